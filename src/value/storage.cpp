#include "tensorkeep/storage.hpp"

#include <algorithm>
#include <utility>

namespace tensorkeep {
namespace {

class MemoryStorage final : public Storage {
 public:
  MemoryStorage(std::span<const std::byte> borrowed, std::shared_ptr<const void> owner)
      : owner_(std::move(owner)), bytes_(borrowed) {}
  explicit MemoryStorage(std::string owned)
      : owned_(std::move(owned)), bytes_(std::as_bytes(std::span(owned_))) {}

  std::uint64_t size() const override { return bytes_.size(); }
  const std::byte* data() const override { return bytes_.data(); }
  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    std::ranges::copy(bytes_.subspan(offset, out.size()), out.begin());
  }

 private:
  std::shared_ptr<const void> owner_;
  std::string owned_;
  std::span<const std::byte> bytes_;
};

}  // namespace

StoragePtr borrow(std::span<const std::byte> bytes, std::shared_ptr<const void> owner) {
  return std::make_shared<MemoryStorage>(bytes, std::move(owner));
}

StoragePtr own(std::string bytes) { return std::make_shared<MemoryStorage>(std::move(bytes)); }

}  // namespace tensorkeep
