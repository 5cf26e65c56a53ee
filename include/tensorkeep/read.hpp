#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "tensorkeep/tensor.hpp"

// Reading the values of strided tensors, row-major whatever their strides, into memory that the
// caller owns. A large read uses several threads, and any number of reads may run at once.
//
// They throw CorruptError if the data fails its checksum, and then the memory holds anything.
// They throw MismatchError if the tensor is sparse, nested or meta, or if the memory has the wrong
// size. A quantized tensor gives its stored integers, and needs no room for its scales.
namespace tensorkeep {

/// `out` takes exactly tensor.nbytes().
void read(const Tensor& tensor, std::span<std::byte> out);

/// Reads `count` entries of the first dimension, from `first` on. Of a file that tensorkeep wrote,
/// only the 4 MiB blocks that hold them are read.
void read_rows(const Tensor& tensor, std::int64_t first, std::int64_t count,
               std::span<std::byte> out);

struct ReadRequest {
  const Tensor* tensor;
  /// Takes tensor->nbytes(). If it is null, the data is only verified.
  std::byte* out;
};

/// Reads many tensors in one pass, which is faster than one by one.
void read_all(std::span<const ReadRequest> requests);

/// A tensor that reads as `tensor` cast to another floating dtype, rounded as torch does. Throws
/// MismatchError unless the dtypes are equal or both floating, and so does a read that meets a
/// value too large for `dtype`.
Tensor cast(const Tensor& tensor, DType dtype);

/// The values in a new vector. Floats of any width can be read as float or double.
template <class T>
std::vector<T> read_as(const Tensor& tensor) {
  const Tensor converted = cast(tensor, dtype_of<T>());
  std::vector<T> values(converted.storage ? converted.numel() : 0);
  read(converted, std::as_writable_bytes(std::span(values)));
  return values;
}

}  // namespace tensorkeep
