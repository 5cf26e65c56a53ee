#pragma once

#include <string>
#include <vector>

#include "value/budget.hpp"
#include "value/paths.hpp"

namespace tensorkeep {

/// Whether the node is laid out as an nn.Module, or is torch.compile's wrapper of one.
bool is_module(const Node& node);

/// A module's weights, as nn.Module.state_dict() names them. Throws FormatError if only its code
/// could list them. `place` is its path, for that error.
std::vector<NamedNode> module_weights(const Node& module, const std::string& place, Budget& budget);

}  // namespace tensorkeep
