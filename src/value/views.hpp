#pragma once

#include <functional>
#include <utility>

#include "tensorkeep/storage.hpp"
#include "tensorkeep/tensor.hpp"

// Storages that are computed from another as they are read. None of them holds a copy.
namespace tensorkeep {

/// How much to read at a time to compute from it: what stays in the processor's cache, unless each
/// read may be a request to a server.
inline std::size_t step_bytes(Access access) {
  return access == Access::Parallel ? std::size_t{256} << 10 : std::size_t{4} << 20;
}

/// The base of such storages: checksums and the way to read are those of the one underneath.
class DerivedStorage : public Storage {
 public:
  DerivedStorage(StoragePtr base, std::uint64_t size) : base_(std::move(base)), size_(size) {}

  std::uint64_t size() const final { return size_; }
  void verify_range(std::uint64_t /*offset*/, std::uint64_t /*count*/) const override {
    base_->verify();
  }
  Access access() const final { return base_->access(); }

 protected:
  const Storage& base() const { return *base_; }

 private:
  StoragePtr base_;
  std::uint64_t size_;
};

/// A range of `base`, or `base` itself if the range is all of it.
StoragePtr slice(StoragePtr base, std::uint64_t offset, std::uint64_t size);

/// The pieces one after another. They are in memory, or computed from it.
StoragePtr joined(std::vector<StoragePtr> pieces);

/// A storage with no bytes, whose verify() runs `check`. It stands for a part of a file that only a
/// full verification looks at.
StoragePtr deferred_check(std::function<void()> check);

/// Turns whole input elements into as many output elements.
using ElementMap = std::function<void(std::span<const std::byte> in, std::span<std::byte> out)>;

/// `base`, with each element of `in_size` bytes mapped to one of `out_size` bytes.
StoragePtr map_elements(const StoragePtr& base, std::size_t in_size, std::size_t out_size,
                        ElementMap map);

/// The bytes of one real number, of which a complex element has two.
inline std::size_t number_size(DType dtype) {
  return info(dtype).size / (info(dtype).category == Category::Complex ? 2 : 1);
}

/// `base`, with the bytes of each number reversed.
StoragePtr swap_bytes(StoragePtr base, DType dtype);

/// The stored elements of a strided tensor, laid out by `dense_strides`, which must be dense.
StoragePtr gather(const Tensor& tensor, const Shape& dense_strides);

/// The values of a strided tensor in the same way: gather(), with its conj and neg bits applied.
StoragePtr values_of(const Tensor& tensor, const Shape& dense_strides);
StoragePtr row_major(const Tensor& tensor);

/// Whether its values lie in its storage just as row_major() gives them, with the usual strides.
bool is_row_major(const Tensor& tensor);

}  // namespace tensorkeep
