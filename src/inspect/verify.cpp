#include "inspect/verify.hpp"

#include <algorithm>

#include "io/mover.hpp"
#include "tensorkeep/error.hpp"
#include "value/compact.hpp"
#include "value/paths.hpp"

namespace tensorkeep {
namespace {

bool views(const Tensor& tensor, const Storage* storage) {
  return tensor.storage.get() == storage ||
         std::ranges::any_of(tensor.parts, [&](const auto& part) {
           const Tensor* inner = part.second->template as<Tensor>();
           return inner && inner->storage.get() == storage;
         });
}

}  // namespace

std::vector<Damage> find_damage(const File& file) {
  std::vector<NamedStorage> parts;
  for (const StorageUse& use : storages_of(*file.graph.root()))
    parts.push_back({"a storage", use.storage});
  parts.insert(parts.end(), file.unused.begin(), file.unused.end());
  std::vector<Transfer> transfers;
  for (const NamedStorage& part : parts) transfers.push_back({part.storage});

  std::vector<Damage> found;
  const std::vector<std::string> failures = try_transfers(transfers);
  std::vector<NamedNode> tensors;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (failures[i].empty()) continue;
    if (tensors.empty()) tensors = named_tensors(*file.graph.root());
    // Without the advice on loading that follows the cause.
    Damage& damage =
        found.emplace_back(Damage{{}, failures[i].substr(0, failures[i].find(". Restore"))});
    for (const auto& [path, node] : tensors) {
      if (views(*node->as<Tensor>(), parts[i].storage.get())) damage.names.push_back(path);
    }
    if (damage.names.empty() && !parts[i].name.empty()) damage.names.push_back(parts[i].name);
  }
  return found;
}

}  // namespace tensorkeep
