#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/walk.hpp"

// What lies behind the dotted paths of tensorkeep/walk.hpp.
namespace tensorkeep {

/// The attributes of an object that is laid out as an nn.Module, else null.
const Dict* module_attributes(const Node& node);

/// The module inside a torch.compile wrapper, else null.
Node* compiled_module(const Node& node);

/// "parent.label", or `label` at the root.
std::string join_path(std::string_view parent, std::string_view label);

/// Gives a path that is taken "#2", "#3" and so on.
void make_paths_unique(std::vector<NamedNode>& places);

/// Where `target` is under `root`, ready for a message: "'model.fc.weight'".
std::string describe_place(Node& root, const Node& target);

}  // namespace tensorkeep
