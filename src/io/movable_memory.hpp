#pragma once

#include <memory>

#include "io/posix/fault_guard.hpp"
#include "tensorkeep/storage.hpp"

namespace tensorkeep {

/// The two fields in which the owner of some memory keeps its address and size. The owner may move
/// the memory at any time, on any thread: it copies the bytes, changes the fields, and only then
/// frees the old place. The fields themselves stay where they are.
struct MovableMemory {
  const std::byte* const* address_field;
  const std::uint64_t* size_field;

  const std::byte* address() const { return __atomic_load_n(address_field, __ATOMIC_ACQUIRE); }
  std::uint64_t size() const { return __atomic_load_n(size_field, __ATOMIC_ACQUIRE); }
};

/// A storage over the bytes that `memory` has now. Each read looks up where they are, and is done
/// again if they moved meanwhile. It throws UnsavableError if they have been freed or cut short.
StoragePtr borrow_movable(MovableMemory memory, std::shared_ptr<const FaultGuard> guard);

}  // namespace tensorkeep
