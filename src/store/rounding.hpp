#pragma once

#include "store/new_value.hpp"

// Mixed-precision training keeps each weight twice: as float32, and rounded to bfloat16.
namespace tensorkeep::store {

/// The float32 numbers of `exact`, rounded to the nearest bfloat16, and from a tie to the even one.
StoragePtr rounded(const StoragePtr& exact);

/// Sets `rounding_of` on each storage that is, to the last bit, another one rounded.
void find_roundings(NewValue& value);

}  // namespace tensorkeep::store
