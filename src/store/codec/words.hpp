#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "tensorkeep/dtype.hpp"

// What the codecs know of a chunk's numbers.
namespace tensorkeep::store {

using ByteSpan = std::span<const std::byte>;

/// A storage is cut into chunks of this size, of which the last may be short.
constexpr std::uint64_t kChunkSize = std::uint64_t{256} << 10;

/// How a chunk's bytes are read as integers.
struct ElementLayout {
  std::uint8_t width = 1;          ///< 1, 2, 4 or 8.
  std::uint8_t exponent_bits = 0;  ///< Those below the sign of a float of 2 or 4 bytes, or else 0.

  bool is_float() const { return exponent_bits > 0; }
  int exponent_shift() const { return 8 * width - 1 - exponent_bits; }
  std::uint32_t exponent_mask() const { return (1U << exponent_bits) - 1; }
  bool is_valid() const {
    return is_float() ? exponent_bits <= 8 && (width == 2 || width == 4)
                      : width == 1 || width == 2 || width == 4 || width == 8;
  }
};

ElementLayout element_layout_of(DType dtype);

template <class Word>
Word word_at(const std::byte* words, std::size_t i) {
  Word word;
  std::memcpy(&word, words + i * sizeof word, sizeof word);
  return word;
}

/// By a sample, the least exponent that `share` of a chunk's floats are at or below.
std::uint8_t exponent_quantile(ByteSpan chunk, ElementLayout layout, double share);

/// This thread's memory for `count` items, which is valid until it asks again with the same `Use`.
template <class Item, class Use>
Item* scratch(std::size_t count) {
  thread_local std::vector<Item> items;
  if (items.size() < count) items.resize(count);
  return items.data();
}

[[noreturn]] void throw_malformed_record();

}  // namespace tensorkeep::store
