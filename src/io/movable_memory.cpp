#include "io/movable_memory.hpp"

#include <cstring>

#include "tensorkeep/error.hpp"

namespace tensorkeep {
namespace {

class MovableStorage final : public Storage {
 public:
  MovableStorage(MovableMemory memory, std::shared_ptr<const FaultGuard> guard)
      : memory_(memory), size_(memory.size()), guard_(std::move(guard)) {}

  std::uint64_t size() const override { return size_; }
  bool is_addressable() const override { return true; }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    if (out.empty()) return;
    follow([&](const std::byte* bytes) { std::memcpy(out.data(), bytes + offset, out.size()); });
  }

  void with_data(const std::function<void(const std::byte*)>& use) const override { follow(use); }

  // An owner that shrinks its memory changes the size a moment after the address.
  void verify_range(std::uint64_t /*offset*/, std::uint64_t count) const override {
    if (count > 0) locate();
  }

 private:
  const std::byte* locate() const {
    const std::byte* address = memory_.address();
    if (address && memory_.size() >= size_) return address;
    throw UnsavableError("a tensor's memory was freed or cut short while it was being read",
                         "Do not resize it on another thread meanwhile");
  }

  template <class Use>
  void follow(const Use& use) const {
    for (;;) {
      const std::byte* address = locate();
      const bool is_complete = guard_->attempt([&] { use(address); });
      if (locate() != address) continue;
      if (is_complete) return;
      throw UnsavableError(
          "a tensor's memory cannot be read. It was freed on another thread, or is mapped from a "
          "file that has been truncated");
    }
  }

  MovableMemory memory_;
  std::uint64_t size_;
  std::shared_ptr<const FaultGuard> guard_;
};

}  // namespace

StoragePtr borrow_movable(MovableMemory memory, std::shared_ptr<const FaultGuard> guard) {
  return std::make_shared<MovableStorage>(memory, std::move(guard));
}

}  // namespace tensorkeep
