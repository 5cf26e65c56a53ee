#pragma once

#include <string>
#include <vector>

#include "tensorkeep/value.hpp"

namespace tensorkeep {

/// 32 hex digits that depend on the value's content: not on devices, strides, what is shared, the
/// order of sets, a state dict's _metadata or a Checkpoint's random state. The order of dicts
/// counts. It is XXH3-128, which detects change but is no defence against a forger.
std::string digest(Node& root);

/// The digests of values from one graph that hold no tensor. What they share is hashed once.
std::vector<std::string> digests_of_leaves(const Items& leaves);

}  // namespace tensorkeep
