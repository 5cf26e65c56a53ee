#pragma once

#include <memory>
#include <span>

#include "tensorkeep/storage.hpp"

namespace tensorkeep {

/// Memory that is about to be filled, for a storage. What is never written takes no room.
class NewMemory {
 public:
  explicit NewMemory(std::size_t size);

  std::span<std::byte> bytes() const { return {memory_.get(), size_}; }

  /// A storage of the first `count` bytes, which keeps the memory.
  StoragePtr first(std::size_t count) const { return borrow(bytes().first(count), memory_); }

 private:
  std::shared_ptr<std::byte[]> memory_;
  std::size_t size_;
};

/// A verified copy of `storage` in memory.
StoragePtr copy_in_memory(const StoragePtr& storage);

}  // namespace tensorkeep
