#pragma once

#include <cstdint>

#include "tensorkeep/value.hpp"

namespace tensorkeep {

/// What Python's re.compile takes at most for this Text or Bytes, in bytes of a Budget.
std::uint64_t pattern_cost(const Node& pattern);

}  // namespace tensorkeep
