#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <optional>

#include <torch/types.h>
#include <torch/utils.h>

#include "tensorkeep/error.hpp"
#include "tensorkeep/read.hpp"

// Between libtorch's dense tensors and tensorkeep's. Include tensorkeep/libtorch.hpp instead.
namespace tensorkeep::libtorch {

inline constexpr auto kScalarTypes = std::to_array<std::pair<DType, c10::ScalarType>>({
    {DType::Float32, at::kFloat},
    {DType::Float64, at::kDouble},
    {DType::Float16, at::kHalf},
    {DType::BFloat16, at::kBFloat16},
    {DType::Int64, at::kLong},
    {DType::Int32, at::kInt},
    {DType::Int16, at::kShort},
    {DType::Int8, at::kChar},
    {DType::UInt8, at::kByte},
    {DType::UInt16, at::kUInt16},
    {DType::UInt32, at::kUInt32},
    {DType::UInt64, at::kUInt64},
    {DType::Bool, at::kBool},
    {DType::Complex32, at::kComplexHalf},
    {DType::Complex64, at::kComplexFloat},
    {DType::Complex128, at::kComplexDouble},
    {DType::Float8E4M3FN, at::kFloat8_e4m3fn},
    {DType::Float8E4M3FNUZ, at::kFloat8_e4m3fnuz},
    {DType::Float8E5M2, at::kFloat8_e5m2},
    {DType::Float8E5M2FNUZ, at::kFloat8_e5m2fnuz},
});

inline c10::ScalarType scalar_type_of(DType dtype) {
  for (const auto& [ours, theirs] : kScalarTypes) {
    if (ours == dtype) return theirs;
  }
  throw MismatchError(std::string(info(dtype).name) + " tensors cannot be loaded into libtorch");
}

/// None if tensorkeep cannot pass such tensors to or from libtorch.
inline std::optional<DType> dtype_for(c10::ScalarType type) {
  for (const auto& [ours, theirs] : kScalarTypes) {
    if (theirs == type) return ours;
  }
  return std::nullopt;
}

/// A new contiguous tensor on the CPU, with the values of `tensor`.
inline torch::Tensor to_torch(const Tensor& tensor) {
  // First, because it refuses a sparse tensor, whose shape may be too large to allocate.
  const Tensor dense = cast(tensor, tensor.dtype);
  torch::Tensor result = torch::empty(dense.shape, torch::dtype(scalar_type_of(dense.dtype)));
  read(dense, {static_cast<std::byte*>(result.data_ptr()), result.nbytes()});
  return result;
}

/// Makes views of libtorch's tensors. Those from one Borrower keep what the tensors share.
class Borrower {
 public:
  /// It keeps the tensor's memory alive, and reads it when it is saved. Throws UnsavableError
  /// unless the tensor is dense and has data.
  Tensor view(const torch::Tensor& tensor) {
    const std::optional<DType> dtype =
        tensor.defined() ? dtype_for(tensor.scalar_type()) : std::nullopt;
    if (!dtype || tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_meta()) {
      throw UnsavableError(
          "only a dense tensor that has data, and is not quantized, can be saved from libtorch");
    }
    StoragePtr& storage = storages_[tensor.storage().unsafeGetStorageImpl()];
    if (!storage)
      storage = std::make_shared<Memory>(
          torch::empty({0}, tensor.options().dtype(at::kByte)).set_(tensor.storage()));
    return {.dtype = *dtype,
            .conjugated = tensor.is_conj(),
            .negated = tensor.is_neg(),
            .shape = tensor.sizes().vec(),
            .strides = tensor.strides().vec(),
            .offset = tensor.storage_offset(),
            .storage = storage,
            .device = tensor.device().str()};
  }

 private:
  class Memory final : public Storage {
   public:
    explicit Memory(torch::Tensor bytes) : bytes_(std::move(bytes)) {}

    std::uint64_t size() const override { return bytes_.nbytes(); }
    const std::byte* data() const override {
      return bytes_.is_cpu() ? static_cast<const std::byte*>(bytes_.const_data_ptr()) : nullptr;
    }
    /// A device is read on the caller's thread, and so after the work on the caller's stream.
    Access access() const override {
      return bytes_.is_cpu() ? Access::Parallel : Access::Sequential;
    }

    void read(std::uint64_t offset, std::span<std::byte> out) const override {
      if (bytes_.is_cpu()) return void(std::copy_n(data() + offset, out.size(), out.data()));
      const auto count = static_cast<std::int64_t>(out.size());
      torch::from_blob(out.data(), {count}, at::kByte)
          .copy_(bytes_.narrow(0, static_cast<std::int64_t>(offset), count));
    }

   private:
    torch::Tensor bytes_;
  };

  std::map<const void*, StoragePtr> storages_;
};

}  // namespace tensorkeep::libtorch
