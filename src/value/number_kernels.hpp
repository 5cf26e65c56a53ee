#pragma once

#include <cstdint>
#include <span>

#include "tensorkeep/dtype.hpp"

// The loops over elements that run on the widest vectors the processor has. Nothing need be
// aligned.
namespace tensorkeep::kernels {

/// Whether it is float32, bfloat16 or float16, the dtypes that the next two functions take.
inline bool is_common_float(DType dtype) {
  return dtype == DType::Float32 || dtype == DType::BFloat16 || dtype == DType::Float16;
}

/// Converts each element, to nearest and ties to even. `out` takes exactly as many.
void cast(DType from, DType to, std::span<const std::byte> in, std::span<std::byte> out);
void widen(DType from, std::span<const std::byte> in, std::span<double> out);

/// Whether any word of `width` bytes is, without its top bit, from `begin` up to but without `end`.
bool has_magnitude_in(std::span<const std::byte> words, std::size_t width, std::uint64_t begin,
                      std::uint64_t end);

/// How many words of 1, 2, 4 or 8 bytes differ, of fewer than 2^32.
std::uint32_t count_unequal(std::span<const std::byte> a, std::span<const std::byte> b,
                            std::size_t width);

// The results of these mean nothing unless their sums are finite.

struct Changes {
  std::uint64_t count;
  double largest;
  double squares;
  double squares_before;
};
Changes sum_changes(std::span<const double> before, std::span<const double> after);

struct Spread {
  double min;
  double max;
  double mean;
  double squares;  ///< Of the distances from the mean.
};
/// `values` must not be empty.
Spread spread_of(std::span<const double> values);

}  // namespace tensorkeep::kernels
