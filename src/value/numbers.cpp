#include "value/numbers.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "value/number_kernels.hpp"
#include "value/views.hpp"

namespace tensorkeep {
namespace {

/// How a small float spends the codes that IEEE 754 keeps for special values.
enum class Specials : std::uint8_t {
  Ieee,
  Finite,        ///< No infinity. The code of all ones is NaN.
  UnsignedZero,  ///< No infinity. The code of negative zero is NaN.
  None,
};

struct SmallFloat {
  int exponent_bits;
  int mantissa_bits;
  int bias;
  Specials specials;

  constexpr std::uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
  constexpr std::uint32_t largest() const {
    if (specials == Specials::Ieee) return sign() - (1U << mantissa_bits) - 1;
    return sign() - (specials == Specials::Finite ? 2 : 1);
  }
  constexpr std::uint32_t nan() const {
    return specials == Specials::UnsignedZero ? sign() : sign() - 1;
  }
};

constexpr SmallFloat kE4M3{4, 3, 7, Specials::Finite};
constexpr SmallFloat kE4M3Unsigned{4, 3, 8, Specials::UnsignedZero};
constexpr SmallFloat kE5M2{5, 2, 15, Specials::Ieee};
constexpr SmallFloat kE5M2Unsigned{5, 2, 16, Specials::UnsignedZero};
constexpr SmallFloat kE2M1{2, 1, 1, Specials::None};

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

double value_of(const SmallFloat& format, std::uint32_t code) {
  if (format.specials == Specials::UnsignedZero && code == format.nan()) return kNan;
  const std::uint32_t magnitude = code & (format.sign() - 1);
  const double sign = magnitude == code ? 1 : -1;
  if (magnitude > format.largest()) {
    const bool is_infinite = format.specials == Specials::Ieee && magnitude == format.largest() + 1;
    return is_infinite ? sign * std::numeric_limits<double>::infinity() : kNan;
  }
  const auto exponent = static_cast<int>(magnitude >> format.mantissa_bits);
  const std::uint32_t one = 1U << format.mantissa_bits;
  return sign * std::ldexp(magnitude % one + (exponent > 0 ? one : 0),
                           std::max(exponent, 1) - format.bias - format.mantissa_bits);
}

template <SmallFloat kFormat>
const std::vector<double>& table_of() {
  static const std::vector<double> table = [] {
    std::vector<double> values(2 * kFormat.sign());
    for (std::uint32_t code = 0; code < values.size(); ++code)
      values[code] = value_of(kFormat, code);
    return values;
  }();
  return table;
}

// To nearest, ties to even. torch narrows a double to a float first, and so rounds twice.
template <SmallFloat kFormat>
std::uint32_t code_of(float value) {
  if (std::isnan(value)) return kFormat.nan();
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const auto own_exponent = static_cast<int>(bits >> 23 & 0xFF);
  const std::uint32_t mantissa = (bits & 0x7FFFFF) | (own_exponent > 0 ? 0x800000 : 0);
  const int exponent = std::max(own_exponent, 1) - 127 + kFormat.bias;
  const int shift = std::min(23 - kFormat.mantissa_bits + std::max(1 - exponent, 0), 25);
  const std::uint32_t rounded =
      (mantissa + (1U << (shift - 1)) - 1 + (mantissa >> shift & 1)) >> shift;
  std::uint32_t code =
      (static_cast<std::uint32_t>(std::max(exponent - 1, 0)) << kFormat.mantissa_bits) + rounded;
  if (code > kFormat.largest()) {
    if (kFormat.specials == Specials::UnsignedZero) return kFormat.nan();
    code = kFormat.largest() + (kFormat.specials == Specials::Ieee ? 1 : 0);
  }
  const bool is_signed =
      bits >> 31 != 0 && (code != 0 || kFormat.specials != Specials::UnsignedZero);
  return code | (is_signed ? kFormat.sign() : 0);
}

template <class Stored, class Convert>
void decode_each(std::span<const std::byte> bytes, std::vector<double>& out,
                 const Convert& convert) {
  out.resize(bytes.size() / sizeof(Stored));
  for (std::size_t i = 0; i < out.size(); ++i) {
    Stored stored;
    std::memcpy(&stored, bytes.data() + i * sizeof stored, sizeof stored);
    out[i] = convert(stored);
  }
}

template <class Stored>
void decode_native(std::span<const std::byte> bytes, std::vector<double>& out) {
  decode_each<Stored>(bytes, out, [](Stored stored) { return static_cast<double>(stored); });
}

void widen(DType dtype, std::span<const std::byte> bytes, std::vector<double>& out) {
  out.resize(bytes.size() / info(dtype).size);
  kernels::widen(dtype, bytes, out);
}

template <SmallFloat kFormat>
void decode_small(std::span<const std::byte> bytes, std::vector<double>& out) {
  decode_each<std::uint8_t>(
      bytes, out, [&table = table_of<kFormat>()](std::uint8_t code) { return table[code]; });
}

void decode_pairs(std::span<const std::byte> bytes, std::vector<double>& out) {
  const std::vector<double>& table = table_of<kE2M1>();
  out.clear();
  for (const std::byte pair : bytes) {
    out.push_back(table[std::to_integer<std::size_t>(pair) & 0xF]);
    out.push_back(table[std::to_integer<std::size_t>(pair) >> 4]);
  }
}

template <class Stored, class Convert>
void encode_each(std::span<const double> values, std::span<std::byte> out, const Convert& convert) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto stored = static_cast<Stored>(convert(values[i]));
    std::memcpy(out.data() + i * sizeof stored, &stored, sizeof stored);
  }
}

void narrow(DType dtype, std::span<const double> values, std::span<std::byte> out) {
  thread_local std::vector<float> floats;
  floats.assign(values.begin(), values.end());
  kernels::cast(DType::Float32, dtype, std::as_bytes(std::span(floats)), out);
}

template <SmallFloat kFormat>
void encode_small(std::span<const double> values, std::span<std::byte> out) {
  encode_each<std::uint8_t>(
      values, out, [](double value) { return code_of<kFormat>(static_cast<float>(value)); });
}

}  // namespace

void decode(DType dtype, std::span<const std::byte> bytes, std::vector<double>& out) {
  switch (dtype) {
    case DType::Int8:
    case DType::QInt8: return decode_native<std::int8_t>(bytes, out);
    case DType::Int16: return decode_native<std::int16_t>(bytes, out);
    case DType::Int32:
    case DType::QInt32: return decode_native<std::int32_t>(bytes, out);
    case DType::Int64: return decode_native<std::int64_t>(bytes, out);
    case DType::UInt16:
    case DType::Bits16: return decode_native<std::uint16_t>(bytes, out);
    case DType::UInt32: return decode_native<std::uint32_t>(bytes, out);
    case DType::UInt64: return decode_native<std::uint64_t>(bytes, out);
    case DType::Float32:
    case DType::Complex64: return widen(DType::Float32, bytes, out);
    case DType::Float64:
    case DType::Complex128: return decode_native<double>(bytes, out);
    case DType::Float16:
    case DType::Complex32: return widen(DType::Float16, bytes, out);
    case DType::BFloat16: return widen(DType::BFloat16, bytes, out);
    case DType::Float8E4M3FN: return decode_small<kE4M3>(bytes, out);
    case DType::Float8E4M3FNUZ: return decode_small<kE4M3Unsigned>(bytes, out);
    case DType::Float8E5M2: return decode_small<kE5M2>(bytes, out);
    case DType::Float8E5M2FNUZ: return decode_small<kE5M2Unsigned>(bytes, out);
    case DType::Float4E2M1FNx2: return decode_pairs(bytes, out);
    case DType::Float8E8M0FNU:
      return decode_each<std::uint8_t>(
          bytes, out, [](int code) { return code == 0xFF ? kNan : std::ldexp(1.0, code - 127); });
    default: return decode_native<std::uint8_t>(bytes, out);
  }
}

void encode(DType dtype, std::span<const double> values, std::span<std::byte> out) {
  switch (dtype) {
    case DType::Float64: return encode_each<double>(values, out, std::identity());
    case DType::Float32: return encode_each<float>(values, out, std::identity());
    case DType::Float16:
    case DType::BFloat16: return narrow(dtype, values, out);
    case DType::Float8E4M3FN: return encode_small<kE4M3>(values, out);
    case DType::Float8E4M3FNUZ: return encode_small<kE4M3Unsigned>(values, out);
    case DType::Float8E5M2: return encode_small<kE5M2>(values, out);
    case DType::Float8E5M2FNUZ: return encode_small<kE5M2Unsigned>(values, out);
    default: throw std::logic_error("not a dtype that can be cast to");
  }
}

bool is_integer(DType dtype) {
  return info(dtype).category == Category::Signed || info(dtype).category == Category::Unsigned;
}

bool is_castable(DType dtype) {
  return info(dtype).category == Category::Float && dtype != DType::Float8E8M0FNU &&
         dtype != DType::Float4E2M1FNx2;
}

StoragePtr cast(const StoragePtr& base, DType from, DType to) {
  if (from == to) return base;
  return map_elements(base, info(from).size, info(to).size, [from, to](auto in, auto out) {
    if (kernels::is_common_float(from) && kernels::is_common_float(to))
      return kernels::cast(from, to, in, out);
    thread_local std::vector<double> values;
    decode(from, in, values);
    encode(to, values, out);
  });
}

}  // namespace tensorkeep
