#pragma once

#include "tensorkeep/value.hpp"

namespace tensorkeep {

/// A copy of `root` with one spelling for what pickle's protocols and the versions of Python,
/// NumPy and torch spell in several. It is for comparing, and cannot be built or saved. Arrays of
/// numbers become tensors of the class numpy.ndarray, which are valid as long as the copy is.
Graph canonical_form(const Node& root);

/// Whether that could differ from `root`. A state dict needs no such copy.
bool has_other_spellings(Node& root);

}  // namespace tensorkeep
