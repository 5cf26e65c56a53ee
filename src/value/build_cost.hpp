#pragma once

#include "tensorkeep/value.hpp"

namespace tensorkeep {

/// Throws FormatError if making Python objects of the values under `roots` would be past a limit.
/// A load calls it before it builds anything, and a save before it writes, so that the two agree.
/// `reached` is reachable_but_scalars() of the roots.
void check_build_cost(const Items& roots, const Items& reached);

}  // namespace tensorkeep
