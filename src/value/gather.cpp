#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "value/views.hpp"

namespace tensorkeep {
namespace {

/// One dimension of a copy, with strides in bytes. The last axis of a box is a run of bytes.
struct Axis {
  std::uint64_t size;
  std::uint64_t from_stride;
  std::uint64_t to_stride;

  std::uint64_t reach() const { return (size - 1) * from_stride; }
};
using Box = std::vector<Axis>;

template <std::size_t kRun>
void copy_runs(const std::byte* from, std::byte* to, Axis axis) {
  for (std::uint64_t i = 0; i < axis.size; ++i) {
    std::memcpy(to + i * axis.to_stride, from + i * axis.from_stride, kRun);
  }
}

void copy_box(const std::byte* from, std::byte* to, std::span<const Axis> box) {
  const Axis& axis = box.front();
  if (box.size() == 1) {
    std::memcpy(to, from, axis.size);
    return;
  }
  if (box.size() == 2) {
    switch (box[1].size) {
      case 1: return copy_runs<1>(from, to, axis);
      case 2: return copy_runs<2>(from, to, axis);
      case 4: return copy_runs<4>(from, to, axis);
      case 8: return copy_runs<8>(from, to, axis);
      default: break;
    }
  }
  for (std::uint64_t i = 0; i < axis.size; ++i) {
    copy_box(from + i * axis.from_stride, to + i * axis.to_stride, box.subspan(1));
  }
}

class GatherStorage final : public DerivedStorage {
 public:
  GatherStorage(StoragePtr base, Box axes)
      : DerivedStorage(std::move(base), axes.front().size * axes.front().to_stride),
        axes_(std::move(axes)),
        // A plain slice passes over its base once, so there the gaps cost less than more requests.
        reads_gaps_(access() == Access::Latent &&
                    std::ranges::is_sorted(axes_, std::greater(), &Axis::from_stride)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    std::vector<std::byte> window;
    while (!out.empty()) {
      // The largest box that starts at `offset` and fits: whole steps of the outermost axis that
      // can.
      std::uint64_t from = 0;
      std::uint64_t rest = offset;
      auto axis = axes_.begin();
      std::uint64_t index = 0;
      for (;; ++axis) {
        index = rest / axis->to_stride;
        rest %= axis->to_stride;
        from += index * axis->from_stride;
        if (rest == 0 && axis->to_stride <= out.size()) break;
      }
      Box box(axis, axes_.end());
      box.front().size = std::min<std::uint64_t>(axis->size - index, out.size() / axis->to_stride);
      const std::uint64_t bytes = box.front().size * axis->to_stride;
      read_box(from, out.data(), box, window);
      offset += bytes;
      out = out.subspan(bytes);
    }
  }

 private:
  // Halves the box until it suits the cache or, if the base must be read, until one read of its
  // whole span is bounded and not mostly gaps.
  void read_box(std::uint64_t from, std::byte* to, Box& box, std::vector<std::byte>& window) const {
    constexpr std::uint64_t kRunsInCache = 4096;
    constexpr std::uint64_t kSmallRead = 16 << 10;
    constexpr std::uint64_t kLargestRead = 1 << 20;
    std::uint64_t span = 1;
    std::uint64_t bytes = 1;
    for (const Axis& axis : box) {
      span += axis.reach();
      bytes *= axis.size;
    }
    Axis* longest = nullptr;
    if (base().is_addressable()) {
      if (bytes / box.back().size <= kRunsInCache) {
        return base().with_data([&](const std::byte* data) { copy_box(data + from, to, box); });
      }
      longest = &*std::ranges::max_element(box.begin(), box.end() - 1, {}, &Axis::size);
    } else if (span <= kSmallRead || (span <= kLargestRead && (reads_gaps_ || span / 8 <= bytes))) {
      window.resize(span);
      base().read(from, window);
      return copy_box(window.data(), to, box);
    } else {
      longest = &*std::ranges::max_element(box, {}, &Axis::reach);
    }
    const Axis whole = *longest;
    const std::uint64_t half = whole.size / 2;
    longest->size = half;
    read_box(from, to, box, window);
    longest->size = whole.size - half;
    read_box(from + half * whole.from_stride, to + half * whole.to_stride, box, window);
    longest->size = whole.size;
  }

  Box axes_;
  bool reads_gaps_;
};

}  // namespace

StoragePtr gather(const Tensor& tensor, const Shape& dense_strides) {
  if (tensor.numel() == 0) return own({});
  const std::uint64_t width = info(tensor.dtype).size;
  StoragePtr extent = slice(tensor.storage, tensor.offset * width, tensor.extent());
  if (info(tensor.dtype).packing > 1) return extent;

  std::vector<std::size_t> inner_first(tensor.shape.size());
  std::iota(inner_first.begin(), inner_first.end(), 0);
  std::ranges::sort(inner_first, {}, [&](std::size_t dim) { return dense_strides[dim]; });
  Box axes{{width, 1, 1}};
  for (const std::size_t dim : inner_first) {
    const auto size = static_cast<std::uint64_t>(tensor.shape[dim]);
    if (size == 1) continue;
    const std::uint64_t stride = tensor.strides[dim] * width;
    Axis& inner = axes.back();
    if (stride == inner.size * inner.from_stride) {
      inner.size *= size;
    } else {
      axes.push_back({size, stride, inner.size * inner.to_stride});
    }
  }
  if (axes.size() == 1) return extent;
  std::ranges::reverse(axes);
  ByteView view;
  for (const Axis& axis : axes) {
    view.shape.push_back(axis.size);
    view.strides.push_back(axis.from_stride);
  }
  if (StoragePtr gathered = extent->gathered(view)) return gathered;
  return std::make_shared<GatherStorage>(std::move(extent), std::move(axes));
}

}  // namespace tensorkeep
