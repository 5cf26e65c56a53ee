#include "tensorkeep/inspect.hpp"

#include <algorithm>
#include <array>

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

Verdict::Status Verdict::status() const {
  if (!damage.empty()) return Status::Damaged;
  if (!obstacle.empty()) return Status::NotChecked;
  return has_checksums ? Status::Intact : Status::NoChecksums;
}

std::string_view name_of(Verdict::Status status) {
  constexpr std::array kNames{"intact", "no checksums", "damaged", "not checked"};
  return kNames[static_cast<std::size_t>(status)];
}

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
    Damage& damage = found.emplace_back(Damage{{}, failures[i]});
    for (const auto& [path, node] : tensors) {
      if (views(*node->as<Tensor>(), parts[i].storage.get())) damage.names.push_back(path);
    }
    if (damage.names.empty() && !parts[i].name.empty()) damage.names.push_back(parts[i].name);
  }
  return found;
}

}  // namespace tensorkeep
