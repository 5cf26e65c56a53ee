#pragma once

#include "store/codec/words.hpp"

// The vector loops of dense.cpp. Words are taken in rows of kStates, and each column has its own
// rANS state, so the bytes are the same on every processor.
//
// A word's change m is a symbol and n plain bits: n = max(floor(log2 |m|), 1) - 1, and the symbol
// is 2 * (2n + (|m| >> n)), plus 1 if m < 0. Its key is kSymbols * context + symbol.
namespace tensorkeep::store::dense {

constexpr std::size_t kStates = 64;
constexpr std::size_t kContexts = 16;
constexpr std::size_t kSymbols = 128;
constexpr int kScaleBits = 10;
constexpr std::uint32_t kScale = 1U << kScaleBits;  ///< The sum of a context's frequencies.
constexpr std::uint32_t kLeastState = 1U << 15;
/// The most 16-bit units that a row adds to the stream. Kernels may touch this many past its ends.
constexpr std::size_t kRowUnits = 3 * kStates;

using States = std::array<std::uint32_t, kStates>;

/// The words of the base, whose context is how far their exponent is below `top_exponent`.
struct Rows {
  const std::byte* base;
  std::size_t count;  ///< Of words, and a multiple of kStates.
  ElementLayout layout;
  std::uint8_t top_exponent;
};

constexpr std::int32_t encoder_entry(std::uint32_t start, std::uint32_t frequency) {
  return static_cast<std::int32_t>(start << 16 | frequency);
}

/// For the slot that is `offset` past its symbol's start.
constexpr std::int32_t decoder_entry(std::uint32_t symbol, std::uint32_t frequency,
                                     std::uint32_t offset) {
  return static_cast<std::int32_t>(symbol << 24 | frequency << 12 | offset);
}

void find_keys(const Rows& rows, const std::byte* chunk, std::uint16_t* keys);

/// `table` has an entry for each key. Returns how many units it wrote.
std::size_t encode(const Rows& rows, const std::byte* chunk, const std::uint16_t* keys,
                   const std::int32_t* table, States& states, std::uint16_t* stream);

/// `table` has kScale entries for each context, and `chunk` may be the base. Returns whether the
/// stream was used up exactly.
bool decode(const Rows& rows, const std::int32_t* table, States states,
            std::span<const std::uint16_t> stream, std::byte* chunk);

}  // namespace tensorkeep::store::dense
