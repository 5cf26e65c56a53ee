#pragma once

#include <string>
#include <vector>

#include "tensorkeep/inspect.hpp"

namespace tensorkeep {

/// The digests of values from one graph that hold no tensor. What they share is hashed once.
std::vector<std::string> digests_of_leaves(const Items& leaves);

}  // namespace tensorkeep
