#include "io/memory.hpp"

#include "io/mover.hpp"
#include "io/posix/platform.hpp"

namespace tensorkeep {

NewMemory::NewMemory(std::size_t size) : memory_(new std::byte[size]), size_(size) {
  platform::advise_huge_pages(bytes());
}

StoragePtr copy_in_memory(const StoragePtr& storage) {
  const NewMemory memory(storage->size());
  run_transfer({storage, memory.bytes().data()}, [] { return "its data"; });
  return memory.first(storage->size());
}

}  // namespace tensorkeep
