#include "value/views.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

namespace tensorkeep {
namespace {

class SliceStorage final : public DerivedStorage {
 public:
  SliceStorage(StoragePtr base, std::uint64_t offset, std::uint64_t size)
      : DerivedStorage(std::move(base), size), offset_(offset) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    base().read(offset_ + offset, out);
  }
  void verify_range(std::uint64_t offset, std::uint64_t count) const override {
    base().verify_range(offset_ + offset, count);
  }
  const std::byte* data() const override {
    return base().data() ? base().data() + offset_ : nullptr;
  }
  bool is_addressable() const override { return base().is_addressable(); }
  void with_data(const std::function<void(const std::byte*)>& use) const override {
    base().with_data([&](const std::byte* bytes) { use(bytes + offset_); });
  }
  StoragePtr gathered(const ByteView& view) const override {
    return base().gathered({offset_ + view.offset, view.shape, view.strides});
  }

 private:
  std::uint64_t offset_;
};

class JoinedStorage final : public Storage {
 public:
  explicit JoinedStorage(std::vector<StoragePtr> pieces) : pieces_(std::move(pieces)) {
    for (const StoragePtr& piece : pieces_) starts_.push_back(starts_.back() + piece->size());
  }

  std::uint64_t size() const override { return starts_.back(); }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    for (std::size_t i = std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1;
         !out.empty(); ++i) {
      const std::size_t count = std::min<std::uint64_t>(out.size(), starts_[i + 1] - offset);
      pieces_[i]->read(offset - starts_[i], out.first(count));
      out = out.subspan(count);
      offset += count;
    }
  }

 private:
  std::vector<StoragePtr> pieces_;
  std::vector<std::uint64_t> starts_{0};  ///< Of each piece, and then the end.
};

class DeferredCheck final : public Storage {
 public:
  explicit DeferredCheck(std::function<void()> check) : check_(std::move(check)) {}

  std::uint64_t size() const override { return 0; }
  void read(std::uint64_t /*offset*/, std::span<std::byte> /*out*/) const override {}
  void verify_range(std::uint64_t /*offset*/, std::uint64_t /*count*/) const override { check_(); }

 private:
  std::function<void()> check_;
};

class MappedStorage final : public DerivedStorage {
 public:
  MappedStorage(const StoragePtr& base, std::size_t in_size, std::size_t out_size, ElementMap map)
      : DerivedStorage(base, base->size() / in_size * out_size),
        in_size_(in_size),
        out_size_(out_size),
        map_(std::move(map)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    const std::uint64_t most =
        std::min<std::uint64_t>(out.size() / out_size_ + 1, step_bytes(access()) / in_size_);
    const std::unique_ptr<std::byte[]> room(new std::byte[most * in_size_ + out_size_]);
    while (!out.empty()) {
      // A read may start or end inside an element, which then is mapped by itself.
      const std::uint64_t skip = offset % out_size_;
      const bool is_partial = skip > 0 || out.size() < out_size_;
      const std::uint64_t count = is_partial ? 1 : std::min(out.size() / out_size_, most);
      const std::span input(room.get(), count * in_size_);
      const std::span output(is_partial ? input.data() + in_size_ : out.data(), count * out_size_);
      base().read(offset / out_size_ * in_size_, input);
      map_(input, output);
      const std::size_t used = std::min<std::size_t>(out.size(), output.size() - skip);
      if (is_partial) std::copy_n(output.data() + skip, used, out.data());
      out = out.subspan(used);
      offset += used;
    }
  }

  void verify_range(std::uint64_t offset, std::uint64_t count) const override {
    const std::uint64_t first = offset / out_size_;
    const std::uint64_t end = (offset + count + out_size_ - 1) / out_size_;
    base().verify_range(first * in_size_, (end - first) * in_size_);
  }

 private:
  std::size_t in_size_;
  std::size_t out_size_;
  ElementMap map_;
};

// The width of one number: a complex element is two.
void negate(std::span<std::byte> number, DType dtype) {
  const Category category = info(dtype).category;
  if (category == Category::Float || category == Category::Complex) {
    // These two have no negative zero: its bits are their NaN.
    const bool unsigned_zero = dtype == DType::Float8E4M3FNUZ || dtype == DType::Float8E5M2FNUZ;
    if (!unsigned_zero || (number.back() << 1) != std::byte{0}) number.back() ^= std::byte{0x80};
    return;
  }
  std::uint64_t value = 0;
  std::memcpy(&value, number.data(), number.size());
  value = -value;
  std::memcpy(number.data(), &value, number.size());
}

}  // namespace

StoragePtr slice(StoragePtr base, std::uint64_t offset, std::uint64_t size) {
  if (offset == 0 && size == base->size()) return base;
  return std::make_shared<SliceStorage>(std::move(base), offset, size);
}

StoragePtr joined(std::vector<StoragePtr> pieces) {
  return pieces.size() == 1 ? pieces.front() : std::make_shared<JoinedStorage>(std::move(pieces));
}

StoragePtr deferred_check(std::function<void()> check) {
  return std::make_shared<DeferredCheck>(std::move(check));
}

StoragePtr map_elements(const StoragePtr& base, std::size_t in_size, std::size_t out_size,
                        ElementMap map) {
  return std::make_shared<MappedStorage>(base, in_size, out_size, std::move(map));
}

StoragePtr swap_bytes(StoragePtr base, DType dtype) {
  const std::size_t width = number_size(dtype);
  if (width == 1) return base;
  return map_elements(base, width, width, [width](auto in, auto out) {
    for (std::size_t at = 0; at < in.size(); at += width) {
      std::reverse_copy(in.data() + at, in.data() + at + width, out.data() + at);
    }
  });
}

bool is_row_major(const Tensor& tensor) {
  std::int64_t span = 1;
  for (std::size_t dim = tensor.shape.size(); dim-- > 0;) {
    if (tensor.strides[dim] != span) return false;
    span *= std::max<std::int64_t>(tensor.shape[dim], 1);
  }
  return !tensor.conjugated && !tensor.negated;
}

StoragePtr row_major(const Tensor& tensor) {
  if (!is_row_major(tensor) || tensor.numel() == 0)
    return values_of(tensor, contiguous_strides(tensor.shape));
  return slice(tensor.storage, tensor.offset * info(tensor.dtype).size, tensor.extent());
}

StoragePtr values_of(const Tensor& tensor, const Shape& dense_strides) {
  StoragePtr stored = gather(tensor, dense_strides);
  const DType dtype = tensor.dtype;
  const bool negate_real = tensor.negated;
  const bool negate_imaginary =
      info(dtype).category == Category::Complex && tensor.negated != tensor.conjugated;
  if (!negate_real && !negate_imaginary) return stored;
  const std::size_t size = info(dtype).size;
  return map_elements(stored, size, size, [=](auto in, std::span<std::byte> out) {
    std::ranges::copy(in, out.begin());
    const std::size_t width = number_size(dtype);
    for (std::size_t at = 0; at < out.size(); at += size) {
      if (negate_real) negate(out.subspan(at, width), dtype);
      if (negate_imaginary) negate(out.subspan(at + width, width), dtype);
    }
  });
}

}  // namespace tensorkeep
