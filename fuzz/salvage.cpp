#include "support.hpp"

// Whatever a salvage gives must be readable.
void tensorkeep::fuzz::run(std::string_view input) {
  File file;
  if (!attempt([&] { file = open(source_of(input), {.salvage = true}); })) return;
  for (const StorageUse& use : storages_of(file.root())) {
    if (use.storage->size() > 1000000) continue;
    std::vector<std::byte> bytes(use.storage->size());
    require(attempt([&] { use.storage->read(0, bytes); }));
  }
}
