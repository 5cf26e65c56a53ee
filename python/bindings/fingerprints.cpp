#include <algorithm>
#include <array>
#include <cstring>

#include "base/xxh3.hpp"
#include "bindings.hpp"
#include "io/posix/fault_guard.hpp"
#include "tensor_attributes.hpp"

namespace tensorkeep::python {
namespace {

/// Up to 64 elements that are spread over a tensor.
class Sample {
 public:
  /// `data` may have been freed.
  std::uint64_t hash(const std::byte* data, const Shape& shape, const Shape& strides,
                     std::size_t item_size, std::uint64_t seed) {
    find_offsets(shape, strides);
    const bool is_there = guard_.attempt([&] {
      for (std::size_t i = 0; i < offsets_.size(); ++i)
        std::memcpy(&bytes_[i * item_size], data + offsets_[i] * item_size, item_size);
    });
    return XXH3_64bits_withSeed(bytes_.data(), is_there ? offsets_.size() * item_size : 0, seed);
  }

 private:
  static constexpr std::int64_t kElements = 64;
  static constexpr std::size_t kWidestElement = 16;

  void find_offsets(const Shape& shape, const Shape& strides) {
    const auto long_dimensions = std::ranges::count_if(shape, [](auto size) { return size > 1; });
    const std::int64_t per_dimension = long_dimensions < 2    ? kElements
                                       : long_dimensions == 2 ? 8
                                                              : 4;
    offsets_.assign(std::ranges::count(shape, 0) > 0 ? 0 : 1, 0);
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      const std::int64_t step = (shape[dim] + per_dimension - 1) / per_dimension;
      const std::size_t before = offsets_.size();
      for (std::int64_t at = step; at < shape[dim]; at += step) {
        for (std::size_t i = 0; i < before && offsets_.size() < kElements; ++i)
          offsets_.push_back(offsets_[i] + at * strides[dim]);
      }
    }
  }

  FaultGuard guard_;
  std::vector<std::int64_t> offsets_;
  std::array<std::byte, kElements * kWidestElement> bytes_{};
};

std::vector<std::optional<std::uint64_t>> fingerprints(const nb::list& tensors,
                                                       nb::handle torch_support) {
  const TorchSupport torch(torch_support);
  const TensorAttributes names;
  Sample sample;
  std::vector<std::optional<std::uint64_t>> found;
  for (const nb::handle tensor : tensors) {
    const bool is_ordinary =
        (tensor.type().is(torch.tensor) || tensor.type().is(torch.parameter)) &&
        is_true(tensor.attr(names.is_cpu)) && tensor.attr(names.layout).is(torch.strided) &&
        !is_true(tensor.attr(names.is_nested)) && !is_true(tensor.attr(names.is_quantized));
    found.emplace_back();
    if (!is_ordinary) continue;
    const bool has_version = !is_true(tensor.attr(names.is_inference)());
    found.back() = sample.hash(
        address_in(tensor.attr(names.data_ptr)()), to_shape(nb::object(tensor.attr(names.shape))),
        to_shape(tensor.attr(names.stride)()), nb::cast<std::size_t>(tensor.attr(names.itemsize)),
        has_version ? nb::cast<std::uint64_t>(tensor.attr(names.version)) : 0);
  }
  return found;
}

}  // namespace

void bind_fingerprints(nb::module_& module) {
  module.def("fingerprints", &fingerprints, "tensors"_a, "torch_support"_a,
             "A hash of each tensor's version and a few of its elements. None for any that is not "
             "an ordinary tensor on the CPU.");
}

}  // namespace tensorkeep::python
