#include "tensorkeep/tensor.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/limits.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/value.hpp"

namespace tensorkeep {
namespace {

[[noreturn]] void impossible(const Tensor& tensor) {
  throw CorruptError(fmt::format("a tensor has the impossible shape {}, strides {} and offset {}",
                                 tensor.shape, tensor.strides, tensor.offset));
}

// Sparse tensors may describe more elements than any integer counts, so only strided ones come
// here.
void check_no_overflow(const Tensor& tensor) {
  std::int64_t bytes = info(tensor.dtype).size;
  std::int64_t last = tensor.offset;
  bool overflow = false;
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    const std::int64_t size = std::max<std::int64_t>(tensor.shape[dim], 1);
    std::int64_t reach = 0;
    overflow |= __builtin_mul_overflow(bytes, size, &bytes);
    overflow |= __builtin_mul_overflow(size - 1, tensor.strides[dim], &reach);
    overflow |= __builtin_add_overflow(last, reach, &last);
  }
  if (overflow || last >= INT64_MAX / info(tensor.dtype).size) impossible(tensor);
}

std::uint64_t packed_bytes(const Tensor& tensor) {
  const DTypeInfo& type = info(tensor.dtype);
  return (tensor.numel() * type.size + type.packing - 1) / type.packing;
}

}  // namespace

std::string_view name_of(Layout layout) {
  constexpr std::array kNames{"strided",    "storage",    "sparse_coo", "sparse_csr",
                              "sparse_csc", "sparse_bsr", "sparse_bsc", "nested",
                              "jagged",     "wrapper",    "unknown"};
  return kNames[static_cast<std::size_t>(layout)];
}

Node* Tensor::part(std::string_view name) const {
  for (const auto& [part_name, node] : parts) {
    if (part_name == name) return node;
  }
  return nullptr;
}

std::uint64_t Tensor::numel() const {
  std::uint64_t count = 1;
  for (const std::int64_t size : shape) count *= static_cast<std::uint64_t>(size);
  return count;
}

std::uint64_t Tensor::nbytes() const {
  std::uint64_t total = storage ? packed_bytes(*this) : 0;
  for (const auto& [name, node] : parts) {
    if (const auto* dense = node->as<Tensor>()) total += packed_bytes(*dense);
  }
  return total;
}

std::uint64_t Tensor::extent() const {
  if (numel() == 0) return 0;
  // torch gives packed tensors the strides of unpacked ones.
  if (info(dtype).packing > 1) return packed_bytes(*this);
  std::int64_t last = 0;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) last += (shape[dim] - 1) * strides[dim];
  return static_cast<std::uint64_t>(last + 1) * info(dtype).size;
}

bool Tensor::is_dense() const {
  const std::uint64_t count = numel();
  if (count == 0) return true;
  // Dense means that, from stride 1 up, each stride is the span of the dimensions below it.
  for (std::int64_t span = 1; static_cast<std::uint64_t>(span) < count;) {
    std::size_t dim = 0;
    while (dim < shape.size() && (shape[dim] == 1 || strides[dim] != span)) ++dim;
    if (dim == shape.size()) return false;
    span *= shape[dim];
  }
  return true;
}

bool is_plain(const Tensor& tensor) {
  return tensor.layout == Layout::Strided && tensor.storage &&
         info(tensor.dtype).category != Category::Quantized;
}

Tensor part_of(const Tensor& tensor, const std::vector<Range>& ranges) {
  if (!is_plain(tensor) || ranges.size() > tensor.shape.size())
    throw MismatchError("only a strided tensor can be cut, and only along its own dimensions");
  Tensor part = tensor;
  part.array = ArrayKind::None;
  for (std::size_t dim = 0; dim < ranges.size(); ++dim) {
    const auto [first, count, step] = ranges[dim];
    part.shape[dim] = count;
    if (count == 0) continue;
    if (first < 0 || first >= tensor.shape[dim] || count < 0 || step < 1 ||
        count - 1 > (tensor.shape[dim] - 1 - first) / step) {
      throw MismatchError(fmt::format("a range lies outside the shape {}", tensor.shape));
    }
    part.offset += first * tensor.strides[dim];
    if (count > 1) part.strides[dim] *= step;
  }
  return part;
}

std::string_view dtype_name(const Tensor& tensor) {
  if (tensor.layout != Layout::Unknown) return info(tensor.dtype).name;
  return tensor.part("dtype")->as<Text>()->utf8;
}

Shape contiguous_strides(const Shape& shape) {
  Shape strides(shape.size());
  std::int64_t span = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = span;
    span *= std::max<std::int64_t>(shape[dim], 1);
  }
  return strides;
}

void check_bounds(const Tensor& tensor) {
  if (tensor.shape.size() > limits::kRank) {
    throw FormatError(fmt::format("a tensor has {} dimensions, which is past the limit of {}",
                                  tensor.shape.size(), limits::kRank));
  }
  const auto negative = [](std::int64_t number) { return number < 0; };
  if (std::ranges::any_of(tensor.shape, negative)) impossible(tensor);
  if (tensor.layout != Layout::Strided && tensor.layout != Layout::RawStorage) return;
  if (tensor.shape.size() != tensor.strides.size() || tensor.offset < 0 ||
      std::ranges::any_of(tensor.strides, negative)) {
    impossible(tensor);
  }
  check_no_overflow(tensor);
  if (!tensor.storage || tensor.numel() == 0) return;
  if (info(tensor.dtype).packing > 1 && !tensor.is_dense()) impossible(tensor);
  const std::uint64_t end = tensor.offset * info(tensor.dtype).size + tensor.extent();
  if (end > tensor.storage->size()) {
    throw CorruptError(fmt::format("a tensor of shape {} needs {} bytes, but its storage has {}",
                                   tensor.shape, end, tensor.storage->size()));
  }
}

}  // namespace tensorkeep
