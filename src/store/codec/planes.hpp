#pragma once

#include <span>
#include <string>
#include <string_view>

#include "tensorkeep/dtype.hpp"

// A chunk of numbers as a record: split into byte planes, each entropy-coded if that pays.
// docs/store.md specifies the record.
namespace tensorkeep::store {

/// How a chunk's bytes are read as integers.
struct ElementLayout {
  std::uint8_t width = 1;  ///< 1, 2, 4 or 8.
  /// Rotated left by a bit, which gives an eight-bit exponent a plane to itself.
  bool rotated = false;
};

ElementLayout element_layout_of(DType dtype);

/// The size that encode() would come to, by a sample.
std::size_t estimate(std::span<const std::byte> chunk, std::span<const std::byte> base,
                     ElementLayout layout);

/// Appends the record to `out`. Unless `base` is empty, it holds the difference from that, which
/// must be as long as the chunk.
void encode(std::span<const std::byte> chunk, std::span<const std::byte> base, ElementLayout layout,
            std::string& out);

/// Fills `chunk`, which must hold the base already if the record is a difference. Returns how it
/// was encoded. Throws CorruptError if the record is malformed, or not the kind expected.
ElementLayout decode(std::string_view record, bool is_difference, std::span<std::byte> chunk);

}  // namespace tensorkeep::store
