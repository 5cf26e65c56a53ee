#pragma once

#include <string>
#include <vector>

#include "tensorkeep/value.hpp"
#include "value/paths.hpp"

namespace tensorkeep {

/// A dict of copies of `values`, in a graph of its own, that needs no class: the tensors lose their
/// subclass, attributes and gradient flags, and their storages are cut to what they use. It is the
/// form that find_weights() gives. Of a state dict's `attributes`, the versions alone are kept.
Graph plain_values(const std::vector<NamedNode>& values, const Node* attributes = nullptr);

}  // namespace tensorkeep
