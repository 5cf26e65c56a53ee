#include "store/history.hpp"

#include "base/lease.hpp"
#include "io/parallel.hpp"

namespace tensorkeep::store {
namespace {

/// This bounds the files that a step needs, however long the run. The fullest come first.
std::vector<PackId> packs_to_open(const Index& index, const std::vector<const Part*>& parts) {
  constexpr std::size_t kMostPacks = 64;
  std::vector<PackId> ids;
  const auto add = [&](const PackId& id) {
    if (ids.size() < kMostPacks && std::ranges::count(ids, id) == 0) ids.push_back(id);
  };
  for (const Part* part : parts) add(part->pack);
  for (const Part* part : parts) {
    std::vector<PackId> needs(part->needs.begin(), part->needs.end());
    std::ranges::stable_sort(needs, std::greater(),
                             [&](const PackId& id) { return index.packs.at(id).records_size; });
    std::ranges::for_each(needs, add);
  }
  return ids;
}

/// Null if it is missing or damaged, which must not stop the next step.
PackPtr open_to_build_on(const Folder& folder, const PackId& id, const PackInfo& info,
                         const OpenPacks& known) {
  const auto open = [pieces = pieces_in(folder.packs(), id)](std::size_t piece) {
    // The next saves will need the same bases.
    const SourcePtr source = pieces(piece);
    return source->access() == Access::Latent ? read_ahead(source) : source;
  };
  try {
    const auto found = known.find(id);
    if (found == known.end()) return std::make_shared<Pack>(id, info, open);
    // A bucket's rules may have expired it, and those take the oldest object first.
    return folder.packs()->status(piece_name(id, 0)) ? found->second : nullptr;
  } catch (const CorruptError&) {
    return nullptr;
  }
}

bool read_intact(const Link& link, std::string& record) {
  try {
    return link.pack->content().read_intact(link.record->offset, link.record->size, record);
  } catch (const CorruptError&) {
    return false;
  }
}

}  // namespace

History::History(const Folder& folder, const Index& index, const std::vector<const Part*>& parts,
                 const OpenPacks& known, const std::set<PackId>& avoid) {
  const std::vector<PackId> ids = packs_to_open(index, parts);
  std::vector<PackPtr> opened(ids.size());
  parallel_for(ids.size(), worker_count(Access::Latent), [&](std::size_t i, Buffer&) {
    opened[i] = open_to_build_on(folder, ids[i], index.packs.at(ids[i]), known);
  });
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (opened[i]) packs_[ids[i]] = opened[i];
    if (opened[i] && !avoid.contains(ids[i])) usable_[ids[i]] = opened[i];
  }
  for (const Part* part : parts) {
    if (!packs_.contains(part->pack)) continue;
    for (const StoredStorage& storage : packs_.at(part->pack)->table().storages) {
      if (part == parts.front() && !storage.rounding_of) by_name_[storage.name] = &storage;
      for (const RecordRef& chunk : storage.chunks) {
        if (const std::optional<Link> link = usable_.link_to(chunk))
          by_content_.try_emplace(link->record->hash, chunk);
      }
    }
  }
}

Chain History::find(const Hash& hash) const {
  const auto found = by_content_.find(hash);
  return found == by_content_.end() ? Chain() : usable_.chain_of(found->second);
}

Chain History::earlier(const StorageInfo& storage, std::size_t index) const {
  const auto found = by_name_.find(storage.name);
  if (found == by_name_.end() || found->second->size != storage.size) return {};
  return usable_.chain_of(found->second->chunks[index]);
}

bool History::is_intact(const Chain& chain) {
  Lease<std::string, Record> record;
  return std::ranges::all_of(chain, [&](const Link& link) {
    return !link.pack->is_local() || read_intact(link, *record);
  });
}

bool History::decode(std::span<const Link> chain, std::span<std::byte> out) {
  Lease<std::string, Record> record;
  try {
    for (const Link& link : chain) {
      if (!read_intact(link, *record)) return false;
      store::decode(link, *record, out);
    }
  } catch (const CorruptError&) {
    return false;
  }
  return hash_of(out) == chain.back().record->hash;
}

std::vector<const Part*> recent_parts(const Index& index, const std::string& name,
                                      const OpenPacks& known) {
  constexpr std::size_t kRecentSteps = 8;
  std::vector<const Part*> recent;
  std::vector<const Part*> at_hand;
  for (std::size_t left = index.steps.size(); left > 0; --left) {
    const Part* part = index.steps[left - 1].part(name);
    if (!part) continue;
    const auto is_known = [&](const PackId& id) { return known.contains(id); };
    if (recent.size() < kRecentSteps) recent.push_back(part);
    if (at_hand.size() < kRecentSteps && std::ranges::all_of(part->needs, is_known))
      at_hand.push_back(part);
  }
  return at_hand.empty() ? recent : at_hand;
}

}  // namespace tensorkeep::store
