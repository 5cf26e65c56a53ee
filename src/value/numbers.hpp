#pragma once

#include <span>
#include <vector>

#include "tensorkeep/dtype.hpp"
#include "tensorkeep/storage.hpp"

// Elements as numbers.
namespace tensorkeep {

/// Signed or unsigned. Booleans and quantized dtypes are not.
bool is_integer(DType dtype);

/// Replaces `out` by the numbers in `bytes`: one for most elements, two for a complex or packed
/// float, and the stored integer for a quantized one.
void decode(DType dtype, std::span<const std::byte> bytes, std::vector<double>& out);

/// The reverse, for a castable dtype. `out` takes exactly that many elements.
void encode(DType dtype, std::span<const double> values, std::span<std::byte> out);

/// `base`, with each element converted, and rounded as torch's Tensor.to rounds it.
StoragePtr cast(const StoragePtr& base, DType from, DType to);

}  // namespace tensorkeep
