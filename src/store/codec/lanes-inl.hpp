// Highway includes this once for each instruction set, so its guard toggles.
#if defined(TENSORKEEP_LANES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TENSORKEEP_LANES_INL
#undef TENSORKEEP_LANES_INL
#else
#define TENSORKEEP_LANES_INL
#endif

#include <array>
#include <cstddef>
#include <cstdint>

#include <hwy/highway.h>

// Words of 2 or 4 bytes in lanes of 32 bits.
HWY_BEFORE_NAMESPACE();
namespace tensorkeep::store::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
constexpr hn::FixedTag<std::uint32_t, 16> kLanes;
#else
constexpr hn::CappedTag<std::uint32_t, 8> kLanes;
#endif
constexpr hn::RebindToSigned<decltype(kLanes)> kSignedLanes;
using Vector = hn::Vec<decltype(kLanes)>;

HWY_INLINE Vector all(std::uint32_t value) { return hn::Set(kLanes, value); }
HWY_INLINE auto as_signed(Vector vector) { return hn::BitCast(kSignedLanes, vector); }

/// For values below 2^31.
HWY_INLINE auto is_less(Vector a, Vector b) {
  return hn::RebindMask(kLanes, hn::Lt(as_signed(a), as_signed(b)));
}

template <class Word>
HWY_INLINE Vector load_words(const void* words, std::size_t i) {
  const auto loaded =
      hn::LoadU(hn::Rebind<Word, decltype(kLanes)>(), static_cast<const Word*>(words) + i);
  if constexpr (sizeof(Word) == 2) {
    return hn::PromoteTo(kLanes, loaded);
  } else {
    return loaded;
  }
}

template <class Word>
HWY_INLINE void store_words(Vector vector, void* words, std::size_t i) {
  const hn::Rebind<Word, decltype(kLanes)> narrow;
  if constexpr (sizeof(Word) == 2) {
    hn::StoreU(hn::TruncateTo(narrow, vector), narrow, static_cast<Word*>(words) + i);
  } else {
    hn::StoreU(vector, narrow, static_cast<Word*>(words) + i);
  }
}

// pack() moves the lanes that are set to the front, and spread() moves the front to those lanes.
// Highway 1.0 has only the first, and without AVX-512 that copies a table at each call.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
template <class Mask>
HWY_INLINE Vector pack(Vector items, Mask mask) {
  return hn::Compress(items, mask);
}

template <class Mask>
HWY_INLINE Vector spread(Vector items, Mask mask) {
  return Vector{_mm512_maskz_expand_epi32(mask.raw, items.raw)};
}
#else
/// For each mask of eight lanes, a byte for each lane.
struct Shuffles {
  std::array<std::uint64_t, 256> packing{};    ///< The lanes that are set, in order.
  std::array<std::uint64_t, 256> spreading{};  ///< How many lanes below each are set.
};

constexpr Shuffles kShuffles = [] {
  Shuffles shuffles;
  for (unsigned mask = 0; mask < 256; ++mask) {
    for (std::uint64_t lane = 0, rank = 0; lane < 8; ++lane) {
      shuffles.spreading[mask] |= rank << 8 * lane;
      if (mask >> lane & 1) shuffles.packing[mask] |= lane << 8 * rank++;
    }
  }
  return shuffles;
}();

template <class Mask>
HWY_INLINE Vector shuffled(Vector items, const std::array<std::uint64_t, 256>& orders, Mask mask) {
  std::array<std::uint8_t, 8> bits{};
  hn::StoreMaskBits(kLanes, mask, bits.data());
  const auto order = hn::LoadU(hn::Rebind<std::uint8_t, decltype(kLanes)>(),
                               reinterpret_cast<const std::uint8_t*>(&orders[bits[0]]));
  return hn::TableLookupLanes(items, hn::IndicesFromVec(kLanes, hn::PromoteTo(kLanes, order)));
}

template <class Mask>
HWY_INLINE Vector pack(Vector items, Mask mask) {
  return shuffled(items, kShuffles.packing, mask);
}

template <class Mask>
HWY_INLINE Vector spread(Vector items, Mask mask) {
  return shuffled(items, kShuffles.spreading, mask);
}
#endif

}  // namespace tensorkeep::store::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
