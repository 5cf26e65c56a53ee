#pragma once

#include <vector>

#include "value/paths.hpp"

namespace tensorkeep {

/// Every tensor, part of one, object and leaf under `root`, by a unique dotted path. Containers are
/// left out, and so is a state dict's _metadata. What is shared appears under each of its names.
std::vector<NamedNode> places_of(Node& root);

}  // namespace tensorkeep
