#pragma once

#include "store/codec/words.hpp"

// The vector loops of sparse.cpp. Each returns how many items it wrote to `out`, in order, and may
// touch kSpareItems more.
namespace tensorkeep::store::sparse {

constexpr std::size_t kSpareItems = 16;

/// A mark is a word's exponent above its position.
constexpr int kPositionBits = 17;
static_assert(kChunkSize / 2 <= 1U << kPositionBits);

/// The positions of the words that differ. It may stop once it has `enough`.
std::size_t find_changes(ByteSpan chunk, ByteSpan base, ElementLayout layout, std::size_t enough,
                         std::uint32_t* out);

/// The marks of the words whose exponent is below `limit`.
std::size_t mark_small(ByteSpan words, ElementLayout layout, std::uint32_t limit,
                       std::uint32_t* out);

/// The marks whose exponent is at least `least`. The others move to the front of `marks`.
std::size_t take_marks(std::span<std::uint32_t> marks, std::uint32_t least, std::uint32_t* out);

}  // namespace tensorkeep::store::sparse
