#include "tensorkeep/dtype.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <stdexcept>
#include <string>

namespace tensorkeep {
namespace {

static_assert(std::endian::native == std::endian::little, "big-endian hosts are not supported");

// In the order of the enumeration.
constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {DType::Bool, "bool", Category::Bool, 1},
    {DType::UInt8, "uint8", Category::Unsigned, 1},
    {DType::Int8, "int8", Category::Signed, 1},
    {DType::Int16, "int16", Category::Signed, 2},
    {DType::Int32, "int32", Category::Signed, 4},
    {DType::Int64, "int64", Category::Signed, 8},
    {DType::UInt16, "uint16", Category::Unsigned, 2},
    {DType::UInt32, "uint32", Category::Unsigned, 4},
    {DType::UInt64, "uint64", Category::Unsigned, 8},
    {DType::Float16, "float16", Category::Float, 2},
    {DType::BFloat16, "bfloat16", Category::Float, 2},
    {DType::Float32, "float32", Category::Float, 4},
    {DType::Float64, "float64", Category::Float, 8},
    {DType::Complex32, "complex32", Category::Complex, 4},
    {DType::Complex64, "complex64", Category::Complex, 8},
    {DType::Complex128, "complex128", Category::Complex, 16},
    {DType::Float8E4M3FN, "float8_e4m3fn", Category::Float, 1},
    {DType::Float8E4M3FNUZ, "float8_e4m3fnuz", Category::Float, 1},
    {DType::Float8E5M2, "float8_e5m2", Category::Float, 1},
    {DType::Float8E5M2FNUZ, "float8_e5m2fnuz", Category::Float, 1},
    {DType::Float8E8M0FNU, "float8_e8m0fnu", Category::Float, 1},
    {DType::Float4E2M1FNx2, "float4_e2m1fn_x2", Category::Float, 1},
    {DType::Bits8, "bits8", Category::Bits, 1},
    {DType::Bits16, "bits16", Category::Bits, 2},
    {DType::Bits1x8, "bits1x8", Category::Bits, 1},
    {DType::Bits2x4, "bits2x4", Category::Bits, 1},
    {DType::Bits4x2, "bits4x2", Category::Bits, 1},
    {DType::QInt8, "qint8", Category::Quantized, 1},
    {DType::QUInt8, "quint8", Category::Quantized, 1},
    {DType::QInt32, "qint32", Category::Quantized, 4},
    {DType::QUInt4x2, "quint4x2", Category::Quantized, 1, 2},
    {DType::QUInt2x4, "quint2x4", Category::Quantized, 1, 4},
    {DType::UInt1, "uint1", Category::Bits, 1},
    {DType::UInt2, "uint2", Category::Bits, 1},
    {DType::UInt3, "uint3", Category::Bits, 1},
    {DType::UInt4, "uint4", Category::Bits, 1},
    {DType::UInt5, "uint5", Category::Bits, 1},
    {DType::UInt6, "uint6", Category::Bits, 1},
    {DType::UInt7, "uint7", Category::Bits, 1},
    {DType::Int1, "int1", Category::Bits, 1},
    {DType::Int2, "int2", Category::Bits, 1},
    {DType::Int3, "int3", Category::Bits, 1},
    {DType::Int4, "int4", Category::Bits, 1},
    {DType::Int5, "int5", Category::Bits, 1},
    {DType::Int6, "int6", Category::Bits, 1},
    {DType::Int7, "int7", Category::Bits, 1},
});
static_assert(std::ranges::is_sorted(kDTypes, {}, &DTypeInfo::dtype) &&
              kDTypes.size() == static_cast<std::size_t>(DType::Int7) + 1);

}  // namespace

const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<std::size_t>(dtype)]; }

std::span<const DTypeInfo> all_dtypes() { return kDTypes; }

std::optional<DType> dtype_named(std::string_view name) {
  for (const DTypeInfo& entry : kDTypes) {
    if (entry.name == name) return entry.dtype;
  }
  return std::nullopt;
}

DType castable_named(std::string_view name) {
  static const std::map<std::string_view, DType> kShortNames{
      {"bf16", DType::BFloat16}, {"fp16", DType::Float16}, {"f16", DType::Float16},
      {"half", DType::Float16},  {"fp32", DType::Float32}, {"f32", DType::Float32}};
  if (kShortNames.contains(name)) return kShortNames.at(name);
  const std::optional<DType> dtype = dtype_named(name.substr(name.rfind('.') + 1));
  if (dtype && is_castable(*dtype)) return *dtype;
  std::string message = "the dtype must be one of";
  for (const DTypeInfo& known : kDTypes) {
    if (is_castable(known.dtype)) message.append(" ").append(known.name);
  }
  throw std::invalid_argument(message);
}

}  // namespace tensorkeep
