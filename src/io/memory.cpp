#include "io/memory.hpp"

#include "io/mover.hpp"
#include "io/posix/platform.hpp"

namespace tensorkeep {

NewMemory::NewMemory(std::size_t size) : memory_(new std::byte[size]), size_(size) {
  platform::advise_huge_pages(bytes());
}

StoragePtr copy_in_memory(const StoragePtr& storage) {
  const NewMemory memory(storage->size());
  const Transfer transfer{storage, memory.bytes().data()};
  run_transfers({&transfer, 1}, [](std::size_t) { return "its data"; });
  return memory.first(storage->size());
}

}  // namespace tensorkeep
