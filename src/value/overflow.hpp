#pragma once

#include <string_view>

#include "tensorkeep/dtype.hpp"
#include "tensorkeep/storage.hpp"

namespace tensorkeep {

/// Whether both are floats, and `from` has values that are too large for `to`.
bool can_overflow(DType from, DType to);

/// `base` as it is, but a read throws MismatchError at a value that is too large for `to`: one that
/// a cast would make infinite, NaN or the largest number there is. `subject` starts that message,
/// and `remedy` ends it.
StoragePtr refuse_overflow(StoragePtr base, DType from, DType to, std::string_view subject,
                           std::string_view remedy);

}  // namespace tensorkeep
