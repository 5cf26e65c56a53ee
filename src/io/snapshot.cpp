#include "io/snapshot.hpp"

#include <atomic>

#include "io/mover.hpp"
#include "io/parallel.hpp"
#include "io/posix/platform.hpp"
#include "value/compact.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kAlignment = 64;

// With no lock, which a fork could leave held.
std::atomic<Buffer*> spare = nullptr;

void keep_as_spare(Buffer* memory) { const std::unique_ptr<Buffer> older(spare.exchange(memory)); }

std::shared_ptr<Buffer> lend_memory() {
  Buffer* memory = spare.exchange(nullptr);
  return {memory ? memory : new Buffer, keep_as_spare};
}

std::uint64_t room_for(const StoragePtr& storage) {
  return storage->size() + -storage->size() % kAlignment;
}

}  // namespace

std::vector<StoragePtr> snapshot(const std::vector<StoragePtr>& storages) {
  std::uint64_t total = kAlignment;
  for (const StoragePtr& storage : storages) total += room_for(storage);
  const std::shared_ptr<Buffer> memory = lend_memory();
  std::span<std::byte> room = memory->take(total);
  platform::advise_huge_pages(room);
  // Else each DataLoader worker would keep a copy, and the next snapshot would fault on every page.
  platform::leave_out_of_forks(room);

  std::vector<Transfer> transfers;
  std::vector<StoragePtr> copies;
  for (const StoragePtr& storage : storages) {
    transfers.push_back({storage, room.data()});
    copies.push_back(borrow(room.first(storage->size()), memory));
    room = room.subspan(room_for(storage));
  }
  run_transfers(transfers, [](std::size_t) { return "a tensor"; });
  return copies;
}

Graph snapshot(const Graph& graph) {
  Graph copy;
  copy.set_root(&checked_copy(graph, copy));
  const std::vector<StorageUse> uses = compact(*copy.root());
  std::vector<StoragePtr> storages;
  for (const StorageUse& use : uses) storages.push_back(use.storage);
  storages = snapshot(storages);
  for (std::size_t i = 0; i < uses.size(); ++i) {
    for (Node* node : uses[i].tensors) node->as<Tensor>()->storage = storages[i];
  }
  return copy;
}

void release_snapshot_memory() { keep_as_spare(nullptr); }

}  // namespace tensorkeep
