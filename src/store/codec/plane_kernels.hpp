#pragma once

#include <array>
#include <cstdint>

#include "store/codec/words.hpp"

// Between a chunk's words and their byte planes.
namespace tensorkeep::store::planes {

enum class Transform : std::uint8_t { None, Rotate, Subtract };

using Planes = std::array<const char*, 8>;

/// Word `i` as it is split.
template <class Word, Transform kTransform>
Word forward(const std::byte* chunk, const std::byte* base, std::size_t i) {
  const Word word = word_at<Word>(chunk, i);
  if constexpr (kTransform == Transform::Subtract) {
    // Zigzag, so that a small change of either sign is a small number.
    const auto change = static_cast<Word>(word - word_at<Word>(base, i));
    return static_cast<Word>(change << 1 ^ -(change >> (8 * sizeof(Word) - 1)));
  }
  return kTransform == Transform::Rotate
             ? static_cast<Word>(word << 1 | word >> (8 * sizeof(Word) - 1))
             : word;
}

/// Rotating left by a bit gives an eight-bit exponent a plane to itself.
inline bool is_rotated(ElementLayout layout) { return layout.exponent_bits == 8; }

/// Calls `use.operator()<Word, Transform>()` for the given encoding.
template <class Use>
void dispatch(ElementLayout layout, bool is_difference, const Use& use) {
  const auto with_word = [&]<class Word>() {
    if (is_difference) return use.template operator()<Word, Transform::Subtract>();
    if (is_rotated(layout)) return use.template operator()<Word, Transform::Rotate>();
    use.template operator()<Word, Transform::None>();
  };
  switch (layout.width) {
    case 1: return with_word.template operator()<std::uint8_t>();
    case 2: return with_word.template operator()<std::uint16_t>();
    case 4: return with_word.template operator()<std::uint32_t>();
    default: return with_word.template operator()<std::uint64_t>();
  }
}

/// Writes the planes one after another: of the difference from `base`, unless that is empty.
void split(ByteSpan chunk, ByteSpan base, ElementLayout layout, char* out);

/// The reverse. For a difference, `chunk` must hold the base.
void join(const Planes& planes, ElementLayout layout, bool is_difference,
          std::span<std::byte> chunk);

}  // namespace tensorkeep::store::planes
