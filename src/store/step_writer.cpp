#include "store/step_writer.hpp"

#include <algorithm>
#include <unordered_map>

#include "formats/torch/loadable.hpp"
#include "formats/torch/pickle.hpp"
#include "io/parallel.hpp"
#include "store/packs.hpp"
#include "tensorkeep/io.hpp"
#include "value/paths.hpp"
#include "value/walk.hpp"

namespace tensorkeep::store {
namespace {

struct FirstHalf {
  std::size_t operator()(const Hash& hash) const { return hash[0]; }
};

/// What recent steps hold. All that it offers is safe from pruning while it lives.
class History {
 public:
  History(const Folder& folder, bool use_differences) {
    constexpr std::size_t kRecentSteps = 8;
    std::vector<StepFile> files = folder.step_files();
    for (; !files.empty() && manifests_.size() < kRecentSteps; files.pop_back()) {
      try {
        if (const auto bytes = folder.read(files.back()))
          manifests_.push_back(parse_manifest(*bytes));
      } catch (const CorruptError&) {
        continue;  // A damaged step must not stop the next one.
      }
    }
    for (const Manifest& manifest : manifests_) add(folder, manifest);
    if (manifests_.empty() || !use_differences) return;
    for (const StoredStorage& storage : manifests_.front().storages)
      latest_[storage.name] = &storage;
  }

  /// A chunk with this content. It is read first, so that no step is born damaged.
  const Chunk* find(const Hash& hash) const {
    const auto known = by_content_.find(hash);
    if (known == by_content_.end()) return nullptr;
    const Chunk& chunk = *known->second;
    const bool is_sound = succeeds([&] {
      if (chunk.base) packs_.read(*chunk.base);
      packs_.read(chunk.record);
    });
    return is_sound ? &chunk : nullptr;
  }

  /// The chunk at the same place in the latest step, if its base could be read into `out`.
  const Chunk* read_base(const StoredStorage& storage, std::size_t index,
                         std::span<std::byte> out) const {
    const auto earlier = latest_.find(storage.name);
    if (earlier == latest_.end() || earlier->second->size != storage.size) return nullptr;
    const Chunk& chunk = earlier->second->chunks[index];
    return succeeds([&] { packs_.decode(chunk.base.value_or(chunk.record), std::nullopt, out); })
               ? &chunk
               : nullptr;
  }

 private:
  template <class Read>
  static bool succeeds(const Read& read) {
    try {
      read();
      return true;
    } catch (const CorruptError&) {
      return false;
    }
  }

  void add(const Folder& folder, const Manifest& manifest) {
    // This bounds the files that a step needs, however long the run. The fullest come first.
    constexpr std::size_t kMostPacks = 64;
    std::map<PackId, std::uint64_t> bytes;
    for (const StoredStorage& storage : manifest.storages) {
      for (const Chunk& chunk : storage.chunks) {
        by_content_.try_emplace(chunk.hash, &chunk);
        bytes[chunk.record.pack] += chunk.record.size;
        if (chunk.base) bytes[chunk.base->pack] += chunk.base->size;
      }
    }
    std::vector<std::pair<PackId, std::uint64_t>> fullest(bytes.begin(), bytes.end());
    std::ranges::sort(fullest, std::greater(), &std::pair<PackId, std::uint64_t>::second);
    for (const auto& [pack, size] : fullest) {
      if (packs_.count() < kMostPacks) packs_.add(folder, pack);
    }
  }

  std::vector<Manifest> manifests_;  ///< Newest first.
  OpenPacks packs_;
  std::unordered_map<Hash, const Chunk*, FirstHalf> by_content_;
  std::unordered_map<std::uint64_t, const StoredStorage*> latest_;
};

class StepWriter {
 public:
  StepWriter(const Folder& folder, const std::vector<NewStorage>& storages, bool use_differences)
      : history_(folder, use_differences), pack_(folder), storages_(storages) {}

  Manifest write_data() {
    Access access = Access::Parallel;
    std::vector<std::vector<Place>> tasks(1);
    std::uint64_t task_bytes = 0;
    for (const NewStorage& storage : storages_) {
      access = combine(access, storage.bytes->access());
      StoredStorage& stored =
          manifest_.storages.emplace_back(StoredStorage{storage.name, storage.bytes->size()});
      while (stored.chunks.size() * kChunkSize < stored.size) {
        if (task_bytes >= kChunkBytes) tasks.emplace_back();
        task_bytes =
            (tasks.back().empty() ? 0 : task_bytes) + stored.chunk_size(stored.chunks.size());
        tasks.back().push_back({manifest_.storages.size() - 1, stored.chunks.size()});
        stored.chunks.emplace_back();
      }
    }
    parallel_for(tasks.size(), worker_count(access), [&](std::size_t task, Buffer& buffer) {
      PackWriter::Batch batch(pack_);
      for (const Place& place : tasks[task]) write_chunk(place, buffer, batch);
      batch.flush();
    });
    for (const auto& [repeat, first] : repeats_) *repeat = *first;
    for (const NewStorage& storage : storages_) storage.bytes->verify();
    return std::move(manifest_);
  }

  void commit_pack() { pack_.commit(); }

 private:
  struct Place {
    std::size_t storage;
    std::size_t index;
  };

  void write_chunk(const Place& place, Buffer& buffer, PackWriter::Batch& batch) {
    StoredStorage& stored = manifest_.storages[place.storage];
    Chunk& chunk = stored.chunks[place.index];
    const auto room = buffer.take(2 * kChunkSize);
    const auto bytes = room.first(stored.chunk_size(place.index));
    // A copy, so that the hash is of what is encoded even if another thread changes the tensor.
    storages_[place.storage].bytes->read(place.index * kChunkSize, bytes);
    chunk.hash = hash_of(bytes);
    if (is_repeat(chunk)) return;
    if (const Chunk* known = history_.find(chunk.hash)) {
      chunk = *known;
      return;
    }
    const ElementLayout layout = storages_[place.storage].layout;
    std::span<std::byte> base = room.subspan(kChunkSize, bytes.size());
    const Chunk* earlier = history_.read_base(stored, place.index, base);
    if (earlier &&
        !difference_pays(*earlier, estimate(bytes, base, layout), estimate(bytes, {}, layout)))
      earlier = nullptr;
    batch.add(chunk.record, [&](std::string& out) {
      encode(bytes, earlier ? base : std::span<std::byte>(), layout, out);
    });
    if (!earlier) return;
    chunk.base = earlier->base.value_or(earlier->record);
    chunk.versions = earlier->versions + 1;
    chunk.mean_size = static_cast<std::uint32_t>(
        (std::uint64_t{mean_size(*earlier)} * earlier->versions + chunk.record.size) /
        chunk.versions);
  }

  static std::uint32_t mean_size(const Chunk& chunk) {
    return chunk.base ? chunk.mean_size : chunk.record.size;
  }

  // Differences grow as the weights drift from their base. Once one is larger than the mean so far,
  // the base included, a fresh base makes the run smaller.
  static bool difference_pays(const Chunk& earlier, std::size_t as_difference,
                              std::size_t as_whole) {
    return as_difference < as_whole * 95 / 100 && as_difference < mean_size(earlier) &&
           earlier.versions < UINT32_MAX;
  }

  bool is_repeat(Chunk& chunk) {
    const std::scoped_lock lock(mutex_);
    const auto [first, is_new] = firsts_.try_emplace(chunk.hash, &chunk);
    if (!is_new) repeats_.emplace_back(&chunk, first->second);
    return !is_new;
  }

  History history_;
  PackWriter pack_;
  const std::vector<NewStorage>& storages_;
  Manifest manifest_;
  std::mutex mutex_;
  std::unordered_map<Hash, const Chunk*, FirstHalf> firsts_;
  std::vector<std::pair<Chunk*, const Chunk*>> repeats_;
};

}  // namespace

std::vector<NewStorage> flatten(const Graph& graph) {
  Graph copy;
  Node& root = checked_copy(graph, copy);
  const std::vector<StorageUse> uses = without_arrays(compact(root));
  TorchPickle pickle = write_torch_pickle(root, uses);
  std::unordered_map<const Storage*, std::uint64_t> names;
  for (const auto& [path, node] : as_unsavable([&] { return named_tensors(root); })) {
    names.try_emplace(node->as<Tensor>()->storage.get(),
                      hash_of(std::as_bytes(std::span(path)))[0]);
  }
  std::vector<NewStorage> storages;
  for (StoragePtr& bytes : pickle.storages) {
    const std::size_t key = storages.size();
    const ElementLayout layout =
        key < uses.size() ? element_layout_of(uses[key].tensors.front()->as<Tensor>()->dtype)
                          : ElementLayout{};
    storages.push_back(
        {names.try_emplace(bytes.get(), key + 1).first->second, layout, std::move(bytes)});
  }
  storages.push_back({0, {}, own(std::move(pickle.bytes))});
  return storages;
}

void check_writable(const Folder& folder, std::int64_t step, const SaveOptions& options) {
  if (step < 0) throw std::invalid_argument("a step cannot be negative");
  if (!options.overwrite && folder.find(step)) {
    throw PathError("the store has this step. Ask for overwrite to replace it",
                    folder.label_of(step), std::errc::file_exists);
  }
}

void write_step(const Folder& folder, std::int64_t step, const std::vector<NewStorage>& storages,
                const SaveOptions& options, bool use_differences) {
  StepWriter writer(folder, storages, use_differences);
  Manifest manifest = writer.write_data();
  manifest.metrics = options.metrics;
  const std::string bytes = serialize(manifest);

  const std::unique_ptr<Lock> lock = folder.lock();
  check_writable(folder, step, options);
  writer.commit_pack();
  const std::vector<StepFile> files = folder.all_step_files();
  folder.write({files.empty() ? 1 : files.back().sequence + 1, step}, bytes);
  for (const StepFile& file : files) {
    if (file.step == step) folder.steps().remove(Folder::name_of(file));
  }
}

}  // namespace tensorkeep::store
