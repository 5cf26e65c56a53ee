#include "store/repack.hpp"

#include <algorithm>

#include "io/parallel.hpp"

namespace tensorkeep::store {

Repack::Repack(const Folder& folder, std::vector<KeptStep> steps)
    : folder_(folder), steps_(std::move(steps)), pack_sizes_(folder.pack_sizes()) {
  std::uint64_t plain_bytes = 0;
  for (const KeptStep& step : steps_) {
    plain_bytes += step.manifest.logical_bytes();
    expected_bytes_ += step.bytes.size();
    for (const StoredStorage& storage : step.manifest.storages) {
      for (std::size_t i = 0; i < storage.chunks.size(); ++i) {
        const Chunk& chunk = storage.chunks[i];
        Use& use = uses_[chunk.record];
        use = {storage.chunk_size(i), use.direct_uses + 1, chunk.base};
        if (chunk.base) uses_.try_emplace(*chunk.base);
      }
    }
  }
  constexpr std::uint64_t kUsualWastePercent = 25;
  std::uint64_t pack_bytes = plan_moves(kUsualWastePercent);
  if (pack_bytes > plain_bytes) {
    detach_costly_bases();
    pack_bytes = plan_moves(0);
  }
  expected_bytes_ += pack_bytes;
}

void Repack::detach_costly_bases() {
  std::map<Location, std::int64_t> savings;
  for (const auto& [location, use] : uses_) {
    const auto plain = static_cast<std::int64_t>(use.raw_size * use.direct_uses);
    savings[use.base.value_or(location)] += plain - location.size;
  }
  for (const auto& [base, saved] : savings) {
    if (saved < 0 && uses_[base].direct_uses == 0) detached_.insert(base);
  }
}

// Returns the bytes that the packs would take afterwards.
std::uint64_t Repack::plan_moves(std::uint64_t tolerated_percent) {
  constexpr std::uint64_t kPackHeader = 64;
  moves_.clear();
  std::uint64_t bytes = 0;
  std::map<PackId, std::uint64_t> used;
  for (const auto& [location, use] : uses_) {
    if (use.base && detached_.contains(*use.base)) {
      moves_[location].stands_alone = true;
      bytes += use.base->size;
    } else if (!detached_.contains(location)) {
      used[location.pack] += location.size;
    }
  }
  std::set<PackId> emptied;
  for (const auto& [pack, live] : used) {
    const std::uint64_t size = pack_sizes_[pack];
    const bool is_wasteful = size > live + kPackHeader + size * tolerated_percent / 100;
    if (is_wasteful) emptied.insert(pack);
    bytes += is_wasteful ? live : size;
  }
  for (const auto& [location, use] : uses_) {
    if (emptied.contains(location.pack) && !detached_.contains(location))
      moves_.try_emplace(location);
  }
  return bytes;
}

void Repack::relocate(Chunk& chunk) const {
  if (const auto move = moves_.find(chunk.record); move != moves_.end()) {
    chunk.record = move->second.to;
    if (move->second.stands_alone) chunk = {chunk.hash, chunk.record};
  }
  if (const auto move = chunk.base ? moves_.find(*chunk.base) : moves_.end();
      move != moves_.end()) {
    chunk.base = move->second.to;
  }
}

void Repack::run() {
  // A pack at a time, with its bases, so that few files are open however many there are.
  PackWriter pack(folder_);
  for (auto first = moves_.begin(); first != moves_.end();) {
    constexpr std::size_t kPerTask = kChunkBytes / kChunkSize;
    OpenPacks packs;
    std::vector<decltype(first)> group;
    for (const PackId from = first->first.pack; first != moves_.end() && first->first.pack == from;
         ++first) {
      const Location& base = uses_.at(first->first).base.value_or(first->first);
      // If one is gone, another process has pruned since the plan was made.
      if (!packs.add(folder_, from) || !packs.add(folder_, base.pack)) return;
      group.push_back(first);
    }
    parallel_for((group.size() + kPerTask - 1) / kPerTask, worker_count(packs.access()),
                 [&](std::size_t task, Buffer& buffer) {
                   PackWriter::Batch batch(pack);
                   for (std::size_t i = task * kPerTask;
                        i < std::min(group.size(), (task + 1) * kPerTask); ++i) {
                     const Location& from = group[i]->first;
                     Move& move = group[i]->second;
                     batch.add(move.to, [&](std::string& out) {
                       if (!move.stands_alone) return void(out += packs.read(from));
                       const auto bytes = buffer.take(uses_.at(from).raw_size);
                       encode(bytes, {}, packs.decode(from, uses_.at(from).base, bytes), out);
                     });
                   }
                   batch.flush();
                 });
  }

  const std::unique_ptr<Lock> lock = folder_.lock();
  pack.commit();
  for (KeptStep& step : steps_) {
    for (StoredStorage& storage : step.manifest.storages) {
      for (Chunk& chunk : storage.chunks) relocate(chunk);
    }
    const std::string bytes = serialize(step.manifest);
    if (bytes != step.bytes && folder_.read(step.file) == step.bytes)
      folder_.write(step.file, bytes);
  }
}

}  // namespace tensorkeep::store
