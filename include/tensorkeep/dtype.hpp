#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

namespace tensorkeep {

/// Every element type that torch can save.
enum class DType : std::uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt16,
  UInt32,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex32,
  Complex64,
  Complex128,
  Float8E4M3FN,
  Float8E4M3FNUZ,
  Float8E5M2,
  Float8E5M2FNUZ,
  Float8E8M0FNU,
  Float4E2M1FNx2,
  Bits8,
  Bits16,
  Bits1x8,
  Bits2x4,
  Bits4x2,
  QInt8,
  QUInt8,
  QInt32,
  QUInt4x2,
  QUInt2x4,
  // torch has no arithmetic for these. They describe subclasses that pack their own data.
  UInt1,
  UInt2,
  UInt3,
  UInt4,
  UInt5,
  UInt6,
  UInt7,
  Int1,
  Int2,
  Int3,
  Int4,
  Int5,
  Int6,
  Int7,
};

enum class Category : std::uint8_t { Bool, Signed, Unsigned, Float, Complex, Bits, Quantized };

struct DTypeInfo {
  DType dtype;
  std::string_view name;  ///< As in torch, without the "torch." prefix.
  Category category;
  std::uint8_t size;  ///< Bytes per element, as strides and offsets count them.
  /// How many elements of the shape share one byte: more than 1 for quint4x2 and quint2x4 alone.
  std::uint8_t packing = 1;
};

const DTypeInfo& info(DType dtype);
std::span<const DTypeInfo> all_dtypes();
std::optional<DType> dtype_named(std::string_view name);

/// Whether tensors can be cast to and from it: any float that is one signed number.
bool is_castable(DType dtype);

/// Such a dtype by torch's name for it, with or without "torch.", or by a short one such as "bf16".
/// Throws std::invalid_argument, which lists the choices.
DType castable_named(std::string_view name);

/// The dtype of a built-in number.
template <class T>
  requires std::is_arithmetic_v<T> && (sizeof(T) <= 8) && (!std::is_same_v<T, bool>)
constexpr DType dtype_of() {
  constexpr std::array kSigned{DType::Int8, DType::Int16, DType::Int32, DType::Int64};
  constexpr std::array kUnsigned{DType::UInt8, DType::UInt16, DType::UInt32, DType::UInt64};
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::Float32 : DType::Float64;
  return (std::is_signed_v<T> ? kSigned : kUnsigned)[std::countr_zero(sizeof(T))];
}

}  // namespace tensorkeep
