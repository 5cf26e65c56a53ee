#include "store/part_writer.hpp"

#include "base/lease.hpp"
#include "io/parallel.hpp"
#include "store/pack_writer.hpp"
#include "store/rounding.hpp"

namespace tensorkeep::store {
namespace {

struct Place {
  std::size_t key;
  std::size_t index;
};

std::uint64_t plain_bytes_of(const NewValue& value) {
  std::uint64_t bytes = 0;
  for (const NewStorage& storage : value) bytes += storage.size;
  return bytes;
}

template <class HashOfChunk>
Hash digest_from(const NewValue& value, const HashOfChunk& hash_of_chunk) {
  std::vector<Hash> content;
  for (std::size_t key = 0; key < value.size(); ++key) {
    content.push_back({value[key].size, value[key].rounding_of.value_or(SIZE_MAX)});
    for (std::size_t index = 0; index < value[key].chunk_count(); ++index)
      content.push_back(hash_of_chunk(key, index));
  }
  return hash_of(std::as_bytes(std::span(content)));
}

class PartWriter {
 public:
  PartWriter(const Folder& folder, std::uint64_t born, const NewValue& value,
             const History& history, const ChainLimits& limits)
      : value_(value),
        history_(history),
        encoder_(value, history, limits),
        pack_(folder.packs(), born, plain_bytes_of(value), limits.worthwhile > 0) {
    for (const NewStorage& storage : value)
      stored_.push_back({storage, std::vector<RecordRef>(storage.chunk_count())});
  }

  WrittenPart write(std::string name) {
    write_chunks();
    WrittenPart written{describe(std::move(name)), {}};
    if (const PackPtr pack = pack_.finish(std::move(stored_))) {
      for (const PackId& id : written.part.needs)
        written.remote_packs[id] = id == pack_.id() ? pack : history_.packs().at(id);
    }
    written.info = pack_.info();
    return written;
  }

 private:
  /// The records of one task, which go into the pack side by side.
  struct Batch {
    std::vector<Record> records;
    std::vector<RecordRef*> refs;
    std::string bytes;
    std::string record;
  };

  std::vector<std::vector<Place>> plan_tasks() const {
    std::vector<std::vector<Place>> tasks;
    // Many, so that the threads finish together.
    const auto task_size =
        std::clamp<std::uint64_t>(plain_bytes_of(value_) / 64, kChunkBytes / 4, kChunkBytes);
    std::uint64_t task_bytes = task_size;
    for (std::size_t key = 0; key < value_.size(); ++key) {
      for (std::size_t index = 0; index < value_[key].chunk_count(); ++index) {
        if (task_bytes >= task_size) {
          tasks.emplace_back();
          task_bytes = 0;
        }
        tasks.back().push_back({key, index});
        task_bytes += value_[key].chunk_size(index);
      }
    }
    return tasks;
  }

  void write_chunks() {
    Access access = pack_.is_local() ? Access::Parallel : Access::Latent;
    for (const NewStorage& storage : value_) access = combine(access, storage.bytes->access());
    const std::vector<std::vector<Place>> tasks = plan_tasks();
    parallel_for(tasks.size(), worker_count(access), [&](std::size_t task, Buffer& buffer) {
      Lease<Batch> lease;
      Batch& batch = *lease;
      batch.records.clear();
      batch.refs.clear();
      batch.bytes.clear();
      for (const Place& place : tasks[task]) write_chunk(place, buffer, batch);
      std::uint32_t number = pack_.append(batch.records, batch.bytes);
      for (RecordRef* ref : batch.refs) *ref = {pack_.id(), number++};
    });
    for (const auto& [repeat, first] : repeats_) *repeat = *first;
    for (const NewStorage& storage : value_) storage.bytes->verify();
  }

  void write_chunk(const Place& place, Buffer& buffer, Batch& batch) {
    const auto [key, index] = place;
    const NewStorage& storage = value_[key];
    const auto room = buffer.take(2 * kChunkSize);
    const auto chunk = room.first(storage.chunk_size(index));
    // A copy, so that the hash is of what is encoded even if another thread changes the tensor.
    const auto read = [&] { storage.bytes->read(place.index * kChunkSize, chunk); };
    if (storage.hashes.empty()) read();
    const Hash hash = storage.hashes.empty() ? hash_of(chunk) : storage.hashes[index];

    RecordRef& ref = stored_[key].chunks[index];
    if (is_repeat(hash, ref)) return;
    if (const std::optional<RecordRef> known = encoder_.reuse(key, index, hash)) {
      ref = *known;
      return;
    }
    if (!storage.hashes.empty()) read();
    const auto base = room.subspan(kChunkSize, chunk.size());
    batch.records.push_back(encoder_.encode(key, index, chunk, base, batch.record));
    batch.records.back().hash = hash;
    batch.refs.push_back(&ref);
    batch.bytes += batch.record;
  }

  bool is_repeat(const Hash& hash, RecordRef& ref) {
    const std::scoped_lock lock(mutex_);
    const auto [first, is_new] = firsts_.try_emplace(hash, &ref);
    if (!is_new) repeats_.emplace_back(&ref, first->second);
    return !is_new;
  }

  const Record& record_at(const RecordRef& ref) const {
    return (ref.pack == pack_.id() ? pack_.records()
                                   : history_.packs().at(ref.pack)->table().records)[ref.number];
  }

  Part describe(std::string name) const {
    Part part{std::move(name), pack_.id(), {pack_.id()}, plain_bytes_of(value_)};
    for (const StoredStorage& storage : stored_) {
      for (const RecordRef& chunk : storage.chunks) {
        for (std::optional<RecordRef> ref = chunk; ref; ref = record_at(*ref).base) {
          part.needs.insert(ref->pack);
          part.read_bytes += record_at(*ref).size;
        }
      }
    }
    part.digest = digest_from(value_, [&](std::size_t key, std::size_t index) {
      return record_at(stored_[key].chunks[index]).hash;
    });
    return part;
  }

  const NewValue& value_;
  const History& history_;
  ChunkEncoder encoder_;
  PackWriter pack_;
  std::vector<StoredStorage> stored_;
  std::mutex mutex_;
  std::unordered_map<Hash, const RecordRef*, FirstHalf> firsts_;
  std::vector<std::pair<RecordRef*, const RecordRef*>> repeats_;
};

}  // namespace

WrittenPart write_part(const Folder& folder, std::uint64_t born, std::string name, NewValue value,
                       const History& history, const ChainLimits& limits) {
  find_roundings(value);
  return PartWriter(folder, born, value, history, limits).write(std::move(name));
}

Hash digest_of(NewValue value) {
  find_roundings(value);
  Buffer buffer;
  return digest_from(value, [&](std::size_t key, std::size_t index) {
    const auto chunk = buffer.take(value[key].chunk_size(index));
    value[key].bytes->read(index * kChunkSize, chunk);
    InterruptScope::poll();
    return hash_of(chunk);
  });
}

}  // namespace tensorkeep::store
