#pragma once

#include <string_view>

#include "tensorkeep/dtype.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/storage.hpp"

namespace tensorkeep {

/// Whether `from` has values that are too large for `to`. From a float to an integer is not judged.
bool can_overflow(DType from, DType to);

/// `base` as it is, but a read throws MismatchError at a value that is too large for `to`: one that
/// a cast would make infinite, NaN or the largest number there is, or wrap around. `subject` starts
/// its cause.
StoragePtr refuse_overflow(StoragePtr base, DType from, DType to, std::string_view subject,
                           Remedy remedy);

}  // namespace tensorkeep
