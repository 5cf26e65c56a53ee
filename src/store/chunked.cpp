#include "store/chunked.hpp"

#include <atomic>

#include "formats/torch/pickle.hpp"
#include "store/rounding.hpp"
#include "tensorkeep/text.hpp"
#include "value/views.hpp"

namespace tensorkeep::store {
namespace {

class ChunkedStorage final : public Storage {
 public:
  ChunkedStorage(std::shared_ptr<const Chunked> value, std::size_t key)
      : value_(std::move(value)), key_(key), info_(value_->storages[key]) {}

  std::uint64_t size() const override { return info_.size; }
  Access access() const override { return value_->access; }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    while (!out.empty()) {
      const std::size_t index = offset / kChunkSize;
      const std::uint64_t skip = offset % kChunkSize;
      const std::size_t count = std::min<std::uint64_t>(out.size(), info_.chunk_size(index) - skip);
      // The codecs take whole words.
      const bool is_aligned = reinterpret_cast<std::uintptr_t>(out.data()) % 4 == 0;
      if (count == info_.chunk_size(index) && is_aligned) {
        value_->decode(key_, index, out.first(count));
      } else {
        std::copy_n(whole_chunk(index) + skip, count, out.data());
      }
      offset += count;
      out = out.subspan(count);
    }
  }

 private:
  // A strided read comes in many small pieces, so each thread keeps its last chunk.
  const std::byte* whole_chunk(std::size_t index) const {
    thread_local std::pair<std::uint64_t, std::size_t> held{0, 0};
    thread_local std::vector<std::byte> bytes;
    if (held != std::pair(id_, index)) {
      held = {0, 0};
      bytes.resize(info_.chunk_size(index));
      value_->decode(key_, index, bytes);
      held = {id_, index};
    }
    return bytes.data();
  }

  static std::uint64_t next_id() {
    static std::atomic<std::uint64_t> last = 0;
    return ++last;
  }

  std::shared_ptr<const Chunked> value_;
  std::size_t key_;
  const StorageInfo& info_;
  std::uint64_t id_ = next_id();
};

}  // namespace

StoragePtr open_storage(const std::shared_ptr<const Chunked>& value, std::size_t key) {
  if (const std::optional<std::size_t> exact = value->storages[key].rounding_of)
    return rounded(open_storage(value, *exact));
  return std::make_shared<ChunkedStorage>(value, key);
}

File parse_value(const std::shared_ptr<const Chunked>& value) {
  const std::vector<StorageInfo>& storages = value->storages;
  const SourcePtr pickle = storage_source(open_storage(value, storages.size() - 1));
  Cursor input(*pickle);
  File file{.format = Format::Store, .has_checksums = true};
  const auto open = [&](const std::string& key, std::uint64_t size, auto /*count*/) {
    const std::size_t index = std::strtoull(key.c_str(), nullptr, 10);
    if (key != std::to_string(index) || index >= storages.size() || storages[index].size < size)
      throw CorruptError("its manifest lacks the storage " + in_quotes(key));
    return slice(open_storage(value, index), 0, size);
  };
  file.graph.set_root(read_torch_pickle(input, file.graph, {.open_storage = open}));
  return file;
}

}  // namespace tensorkeep::store
