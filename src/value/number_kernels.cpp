#include "value/number_kernels.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "value/number_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tensorkeep::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using ByteSpan = std::span<const std::byte>;

constexpr std::size_t kMostLanes = 16;
constexpr hn::CappedTag<std::uint32_t, kMostLanes> kWords;
constexpr hn::Rebind<std::int32_t, decltype(kWords)> kSigned;
constexpr hn::Rebind<float, decltype(kWords)> kFloats;
constexpr hn::Rebind<std::uint16_t, decltype(kWords)> kShorts;
constexpr hn::CappedTag<double, kMostLanes / 2> kDoubles;

/// The bits of a float in each lane.
using Bits = hn::Vec<decltype(kWords)>;

HWY_INLINE Bits all(std::uint32_t value) { return hn::Set(kWords, value); }
HWY_INLINE auto as_floats(Bits bits) { return hn::BitCast(kFloats, bits); }

/// For values below 2^31.
HWY_INLINE auto is_above(Bits bits, std::int32_t limit) {
  return hn::RebindMask(kWords, hn::Gt(hn::BitCast(kSigned, bits), hn::Set(kSigned, limit)));
}

HWY_INLINE Bits load_shorts(const std::byte* in) {
  return hn::PromoteTo(kWords, hn::LoadU(kShorts, reinterpret_cast<const std::uint16_t*>(in)));
}

/// Every NaN gets one code, as in the smaller floats.
HWY_INLINE void store_shorts(Bits codes, Bits original, std::byte* out) {
  const auto is_nan = is_above(hn::And(original, all(0x7FFFFFFF)), 0x7F800000);
  hn::StoreU(hn::TruncateTo(kShorts, hn::IfThenElse(is_nan, all(0x7FFF), codes)), kShorts,
             reinterpret_cast<std::uint16_t*>(out));
}

template <int kBits>
HWY_INLINE Bits shift_rounding_to_even(Bits bits) {
  const Bits is_odd = hn::And(hn::ShiftRight<kBits>(bits), all(1));
  return hn::ShiftRight<kBits>(hn::Add(bits, hn::Add(is_odd, all((1U << (kBits - 1)) - 1))));
}

struct Single {
  static constexpr std::size_t kSize = 4;
  static HWY_INLINE Bits load(const std::byte* in) {
    return hn::LoadU(kWords, reinterpret_cast<const std::uint32_t*>(in));
  }
  static HWY_INLINE void store(Bits bits, std::byte* out) {
    hn::StoreU(bits, kWords, reinterpret_cast<std::uint32_t*>(out));
  }
};

struct Brain {
  static constexpr std::size_t kSize = 2;
  static HWY_INLINE Bits load(const std::byte* in) { return hn::ShiftLeft<16>(load_shorts(in)); }
  static HWY_INLINE void store(Bits bits, std::byte* out) {
    store_shorts(shift_rounding_to_even<16>(bits), bits, out);
  }
};

// Highway's own conversions truncate, and have no infinity, where the processor lacks them.
struct Half {
  static constexpr std::size_t kSize = 2;
  static constexpr std::uint32_t kBiasGap = (127 - 15) << 23;
  static constexpr std::uint32_t kSmallestNormal = kBiasGap + (1 << 23);

  static HWY_INLINE Bits load(const std::byte* in) {
    const Bits code = load_shorts(in);
    const Bits magnitude = hn::And(code, all(0x7FFF));
    const Bits normal = hn::Add(hn::ShiftLeft<13>(magnitude), all(kBiasGap));
    const Bits subnormal =
        hn::BitCast(kWords, hn::Mul(hn::ConvertTo(kFloats, hn::BitCast(kSigned, magnitude)),
                                    hn::Set(kFloats, 0x1p-24F)));
    Bits bits = hn::IfThenElse(is_above(magnitude, 0x3FF), normal, subnormal);
    bits = hn::IfThenElse(is_above(magnitude, 0x7BFF), hn::Or(normal, all(0x7F800000)), bits);
    return hn::Or(bits, hn::ShiftLeft<16>(hn::Xor(code, magnitude)));
  }

  static HWY_INLINE void store(Bits bits, std::byte* out) {
    const Bits magnitude = hn::And(bits, all(0x7FFFFFFF));
    const Bits normal =
        hn::Min(shift_rounding_to_even<13>(hn::Sub(magnitude, all(kBiasGap))), all(0x7C00));
    // Beside one half, a float's last bit is worth as much as a subnormal's, so adding rounds.
    const auto half = hn::Set(kFloats, 0.5F);
    const Bits subnormal = hn::Sub(hn::BitCast(kWords, hn::Add(as_floats(magnitude), half)),
                                   hn::BitCast(kWords, half));
    const Bits code = hn::IfThenElse(is_above(magnitude, kSmallestNormal - 1), normal, subnormal);
    store_shorts(hn::Or(code, hn::ShiftRight<16>(hn::Xor(bits, magnitude))), bits, out);
  }
};

struct Double {
  static constexpr std::size_t kSize = 8;
  static HWY_INLINE void store(Bits bits, std::byte* out) {
    std::array<float, kMostLanes> floats;
    hn::StoreU(as_floats(bits), kFloats, floats.data());
    for (std::size_t i = 0; i < hn::Lanes(kWords); i += hn::Lanes(kDoubles)) {
      const auto some = hn::LoadU(hn::Rebind<float, decltype(kDoubles)>(), &floats[i]);
      hn::StoreU(hn::PromoteTo(kDoubles, some), kDoubles, reinterpret_cast<double*>(out) + i);
    }
  }
};

template <class From, class To>
void convert(ByteSpan in, std::byte* out) {
  const std::size_t count = in.size() / From::kSize;
  std::size_t i = 0;
  for (; i + hn::Lanes(kWords) <= count; i += hn::Lanes(kWords))
    To::store(From::load(in.data() + i * From::kSize), out + i * To::kSize);
  if (i == count) return;
  alignas(double) std::array<std::byte, kMostLanes * sizeof(double)> rest{};
  std::memcpy(rest.data(), in.data() + i * From::kSize, (count - i) * From::kSize);
  To::store(From::load(rest.data()), rest.data());
  std::memcpy(out + i * To::kSize, rest.data(), (count - i) * To::kSize);
}

template <class From>
void convert_from(DType to, ByteSpan in, std::byte* out) {
  switch (to) {
    case DType::Float64: return convert<From, Double>(in, out);
    case DType::Float32: return convert<From, Single>(in, out);
    case DType::BFloat16: return convert<From, Brain>(in, out);
    default: return convert<From, Half>(in, out);
  }
}

void convert_here(DType from, DType to, ByteSpan in, std::byte* out) {
  switch (from) {
    case DType::Float32: return convert_from<Single>(to, in, out);
    case DType::BFloat16: return convert_from<Brain>(to, in, out);
    default: return convert_from<Half>(to, in, out);
  }
}

// The compiler vectorizes the next two loops, for each instruction set.

template <class Word>
HWY_INLINE Word word_at(ByteSpan words, std::size_t i) {
  Word word = 0;
  std::memcpy(&word, words.data() + i * sizeof word, sizeof word);
  return word;
}

template <class Word>
bool has_magnitude_of(ByteSpan words, Word begin, Word count) {
  constexpr Word kMagnitude = std::numeric_limits<Word>::max() >> 1;
  Word found = 0;
  for (std::size_t i = 0; i < words.size() / sizeof(Word); ++i)
    found |= static_cast<Word>((word_at<Word>(words, i) & kMagnitude) - begin) < count ? 1 : 0;
  return found != 0;
}

bool has_magnitude_here(ByteSpan words, std::size_t width, std::uint64_t begin, std::uint64_t end) {
  switch (width) {
    case 1: return has_magnitude_of<std::uint8_t>(words, begin, end - begin);
    case 2: return has_magnitude_of<std::uint16_t>(words, begin, end - begin);
    case 4: return has_magnitude_of<std::uint32_t>(words, begin, end - begin);
    default: return has_magnitude_of<std::uint64_t>(words, begin, end - begin);
  }
}

template <class Word>
std::uint32_t count_unequal_of(ByteSpan a, ByteSpan b) {
  std::uint32_t count = 0;
  for (std::size_t i = 0; i < a.size() / sizeof(Word); ++i)
    count += word_at<Word>(a, i) != word_at<Word>(b, i) ? 1 : 0;
  return count;
}

std::uint32_t count_unequal_here(ByteSpan a, ByteSpan b, std::size_t width) {
  switch (width) {
    case 1: return count_unequal_of<std::uint8_t>(a, b);
    case 2: return count_unequal_of<std::uint16_t>(a, b);
    case 4: return count_unequal_of<std::uint32_t>(a, b);
    default: return count_unequal_of<std::uint64_t>(a, b);
  }
}

using Doubles = hn::Vec<decltype(kDoubles)>;

HWY_INLINE double sum_of(Doubles lanes) { return hn::GetLane(hn::SumOfLanes(kDoubles, lanes)); }
HWY_INLINE double max_of(Doubles lanes) { return hn::GetLane(hn::MaxOfLanes(kDoubles, lanes)); }

/// The vector from `i` on, with `padding` past the end.
HWY_INLINE Doubles load_padded(std::span<const double> values, std::size_t i, double padding) {
  if (i + hn::Lanes(kDoubles) <= values.size()) return hn::LoadU(kDoubles, &values[i]);
  std::array<double, kMostLanes> rest;
  rest.fill(padding);
  std::ranges::copy(values.subspan(i), rest.begin());
  return hn::LoadU(kDoubles, rest.data());
}

Changes sum_changes_here(std::span<const double> before, std::span<const double> after) {
  std::uint64_t count = 0;
  Doubles largest = hn::Zero(kDoubles);
  Doubles squares = largest;
  Doubles squares_before = largest;
  for (std::size_t i = 0; i < before.size(); i += hn::Lanes(kDoubles)) {
    const Doubles old = load_padded(before, i, 0);
    const Doubles now = load_padded(after, i, 0);
    const Doubles change = hn::Abs(hn::Sub(now, old));
    count += hn::CountTrue(kDoubles, hn::Ne(now, old));
    largest = hn::Max(largest, change);
    squares = hn::MulAdd(change, change, squares);
    squares_before = hn::MulAdd(old, old, squares_before);
  }
  return {count, max_of(largest), sum_of(squares), sum_of(squares_before)};
}

Spread spread_here(std::span<const double> values) {
  Doubles sum = hn::Zero(kDoubles);
  Doubles min = hn::Set(kDoubles, values.front());
  Doubles max = min;
  for (std::size_t i = 0; i < values.size(); i += hn::Lanes(kDoubles)) {
    const Doubles some = load_padded(values, i, values.front());
    sum = hn::Add(sum, load_padded(values, i, 0));
    min = hn::Min(min, some);
    max = hn::Max(max, some);
  }
  const double mean = sum_of(sum) / static_cast<double>(values.size());
  Doubles squares = hn::Zero(kDoubles);
  for (std::size_t i = 0; i < values.size(); i += hn::Lanes(kDoubles)) {
    const Doubles gap = hn::Sub(load_padded(values, i, mean), hn::Set(kDoubles, mean));
    squares = hn::MulAdd(gap, gap, squares);
  }
  return {-max_of(hn::Neg(min)), max_of(max), mean, sum_of(squares)};
}

}  // namespace
}  // namespace tensorkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorkeep::kernels {

HWY_EXPORT(convert_here);
HWY_EXPORT(has_magnitude_here);
HWY_EXPORT(count_unequal_here);
HWY_EXPORT(sum_changes_here);
HWY_EXPORT(spread_here);

void cast(DType from, DType to, std::span<const std::byte> in, std::span<std::byte> out) {
  HWY_DYNAMIC_DISPATCH(convert_here)(from, to, in, out.data());
}

void widen(DType from, std::span<const std::byte> in, std::span<double> out) {
  cast(from, DType::Float64, in, std::as_writable_bytes(out));
}

bool has_magnitude_in(std::span<const std::byte> words, std::size_t width, std::uint64_t begin,
                      std::uint64_t end) {
  return HWY_DYNAMIC_DISPATCH(has_magnitude_here)(words, width, begin, end);
}

std::uint32_t count_unequal(std::span<const std::byte> a, std::span<const std::byte> b,
                            std::size_t width) {
  return HWY_DYNAMIC_DISPATCH(count_unequal_here)(a, b, width);
}

Changes sum_changes(std::span<const double> before, std::span<const double> after) {
  return HWY_DYNAMIC_DISPATCH(sum_changes_here)(before, after);
}

Spread spread_of(std::span<const double> values) {
  return HWY_DYNAMIC_DISPATCH(spread_here)(values);
}

}  // namespace tensorkeep::kernels
#endif
