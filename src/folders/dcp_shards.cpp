#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "folders/dcp.hpp"
#include "formats/torch/loadable.hpp"
#include "formats/torch/pickle.hpp"
#include "formats/zip/layout.hpp"
#include "io/parallel.hpp"
#include "io/source_storage.hpp"
#include "tensorkeep/context.hpp"
#include "tensorkeep/text.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep::dcp {
namespace {

std::string entry_name(std::string_view key, const Shape& offsets) {
  return fmt::format("{}@{}", key, fmt::join(offsets, ","));
}

std::string shard_label(std::string_view name) { return "shard " + in_quotes(name); }

// The default planner hands over a value as torch.save wrote it, which knows none of our limits.
void check_saved_value(const std::string& bytes) {
  if (!bytes.starts_with(zip::kLocalSignature)) return;
  const SourcePtr source = storage_source(borrow(std::as_bytes(std::span(bytes))));
  // Pickling it again meets every limit that a load has.
  const File file = as_unsavable([&] { return read_file(source, {.verify = false}); });
  write_torch_pickle(file.root(), without_arrays(storages_of(file.root())));
}

/// Names the shard in the errors of one of its storages.
class ShardStorage final : public DerivedStorage {
 public:
  ShardStorage(const StoragePtr& base, std::string shard)
      : DerivedStorage(base, base->size()), shard_(std::move(shard)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    with_context([&] { return shard_label(shard_); }, [&] { base().read(offset, out); });
  }
  void verify_range(std::uint64_t offset, std::uint64_t count) const override {
    with_context([&] { return shard_label(shard_); }, [&] { base().verify_range(offset, count); });
  }

 private:
  std::string shard_;
};

/// A file that holds chunks: one of our shards, or one chunk's part of a stock shard.
struct Holder {
  File file;
  std::unordered_map<std::string_view, Node*> entries{};

  Node* find(std::string_view name) const {
    const auto entry = entries.find(name);
    return entry == entries.end() ? nullptr : entry->second;
  }
};

Holder open_ours(File shard) {
  Holder holder{std::move(shard)};
  const auto* dict = holder.file.root().as<Dict>();
  if (!dict) throw CorruptError("it is not a shard");
  for (const auto& [key, value] : dict->pairs) {
    if (key->is<Text>()) holder.entries.emplace(key->as<Text>()->utf8, value);
  }
  return holder;
}

Holder open_stock(const SourcePtr& shard, const ChunkOf& wanted, bool verify) {
  const Chunk& chunk = *wanted.chunk;
  shard->require(chunk.begin, chunk.length);
  const StoragePtr bytes = range_of(shard, chunk.begin, chunk.length);
  // All of a one-tensor torch file but its data lies in these ends.
  constexpr std::size_t kEndBytes = 4096;
  if (wanted.item->dtype) {
    const SourcePtr source = keep_ends(storage_source(bytes), kEndBytes);
    if (source->size() < 4 || source->read_string(0, 4) != zip::kLocalSignature) {
      throw FormatError(
          "it is damaged, or was written with a serialization_format other than torch's");
    }
    return {read_whole_file(source, {.verify = verify})};
  }
  File file{.has_checksums = true};
  file.graph.set_root(file.graph.add(bytes_tensor(bytes)));
  return {std::move(file)};
}

/// Copies chunks out of their files, in the form that open_chunks() promises. A value is still a
/// tensor of bytes.
class Collector {
 public:
  Collector(Graph& graph, bool is_stock) : graph_(graph), copier_(graph), is_stock_(is_stock) {}

  Node* take(Node* found, const ChunkOf& wanted, const std::string& shard) {
    const auto& [item, chunk] = wanted;
    const Tensor* tensor = found ? found->as<Tensor>() : nullptr;
    const bool fits =
        tensor &&
        (item->dtype ? (is_stock_ || tensor->dtype == item->dtype) && tensor->shape == chunk->sizes
                     : is_plain(*tensor) && values_.insert(tensor->storage.get()).second);
    if (!fits)
      throw CorruptError(
          fmt::format("its part of {} is not what the metadata says", in_quotes(item->key)));
    if (!is_plain(*tensor)) return copier_.copy(*found);
    Tensor plain = narrow(*tensor, Shape(tensor->shape.size()), tensor->shape);
    StoragePtr& labelled = storages_[tensor->storage.get()];
    if (!labelled) labelled = std::make_shared<ShardStorage>(tensor->storage, shard);
    plain.storage = labelled;
    return graph_.add(std::move(plain));
  }

 private:
  Graph& graph_;
  Copier copier_;
  bool is_stock_;  ///< That writer lists the dtype from before a planner's cast.
  std::map<const Storage*, StoragePtr> storages_;
  std::set<const Storage*> values_;  ///< Each is read into memory, so none may serve twice.
};

Catalog open_catalog(const Directory& folder, bool verify) {
  try {
    return with_context([] { return kCatalogName; },
                        [&] { return read_catalog(*folder.open(kCatalogName), verify); });
  } catch (const std::filesystem::filesystem_error&) {
    const std::vector<std::string> names = folder.list();
    if (std::ranges::count(names, kCatalogName) > 0) throw;
    throw PathError(names.empty() ? "there is no checkpoint"
                                  : "it has no .metadata, so no save into it has finished",
                    folder.location(""), std::errc::no_such_file_or_directory);
  }
}

}  // namespace

Tensor bytes_tensor(const StoragePtr& bytes) {
  return {.dtype = DType::UInt8,
          .shape = {static_cast<std::int64_t>(bytes->size())},
          .strides = {1},
          .storage = bytes};
}

Checkpoint open_checkpoint(const Directory& folder, bool verify) {
  return {open_catalog(folder, verify),
          [&folder](const std::string& name) { return folder.open(name); }};
}

File open_chunks(const Checkpoint& checkpoint, std::span<const ChunkOf> chunks, bool verify) {
  const Catalog& catalog = checkpoint.catalog;
  const auto in_shard = [&](std::size_t file, const auto& action) {
    with_context([&] { return shard_label(catalog.files[file]); }, action);
  };
  std::map<std::size_t, std::size_t> slots;
  std::vector<std::size_t> files;
  for (const ChunkOf& wanted : chunks) {
    if (slots.try_emplace(wanted.chunk->file, files.size()).second)
      files.push_back(wanted.chunk->file);
  }

  std::vector<SourcePtr> shards(files.size());
  std::vector<Holder> holders(catalog.is_stock ? chunks.size() : files.size());
  const unsigned workers = worker_count(Access::Latent);
  parallel_for(files.size(), workers, [&](std::size_t i, Buffer&) {
    in_shard(files[i], [&] {
      const std::string& name = catalog.files[files[i]];
      if (checkpoint.open_value) {
        holders[i] = open_ours(checkpoint.open_value(name));
        return;
      }
      shards[i] = checkpoint.open_file(name);
      if (!catalog.is_stock) holders[i] = open_ours(read_whole_file(shards[i], {.verify = verify}));
    });
  });
  parallel_for(catalog.is_stock ? chunks.size() : 0, workers, [&](std::size_t i, Buffer&) {
    const std::size_t file = chunks[i].chunk->file;
    in_shard(file, [&] { holders[i] = open_stock(shards[slots.at(file)], chunks[i], verify); });
  });

  File result{.format = Format::Distributed, .has_checksums = true, .shards = files.size()};
  for (std::size_t i = 0; i < shards.size(); ++i) {
    result.size += shards[i] ? shards[i]->size() : holders[i].file.size;
    if (shards[i]) result.version += shards[i]->version() + "\n";
  }
  for (Holder& holder : holders) {
    result.has_checksums &= holder.file.has_checksums;
    std::ranges::move(holder.file.unused, std::back_inserter(result.unused));
  }
  Collector collector(result.graph, catalog.is_stock);
  Items nodes;
  for (const ChunkOf& wanted : chunks) {
    const std::size_t file = wanted.chunk->file;
    const Holder& holder = holders[catalog.is_stock ? nodes.size() : slots.at(file)];
    Node* found = catalog.is_stock
                      ? &holder.file.root()
                      : holder.find(entry_name(wanted.item->key, wanted.chunk->offsets));
    in_shard(file, [&] { nodes.push_back(collector.take(found, wanted, catalog.files[file])); });
  }
  parallel_for(chunks.size(), workers, [&](std::size_t i, Buffer&) {
    if (!chunks[i].item->dtype)
      nodes[i]->set(Bytes{read_verified(nodes[i]->as<Tensor>()->storage)});
  });
  result.graph.set_root(result.graph.add(List{std::move(nodes)}));
  return result;
}

Tensor narrow(const Tensor& tensor, const Shape& offsets, const Shape& sizes) {
  Tensor box{.dtype = tensor.dtype,
             .conjugated = tensor.conjugated,
             .negated = tensor.negated,
             .shape = sizes,
             .strides = tensor.strides,
             .offset = tensor.offset,
             .storage = tensor.storage};
  bool fits = offsets.size() == tensor.shape.size() && sizes.size() == offsets.size();
  for (std::size_t dim = 0; fits && dim < sizes.size(); ++dim) {
    fits = offsets[dim] >= 0 && sizes[dim] >= 0 && sizes[dim] <= tensor.shape[dim] - offsets[dim];
    if (fits && sizes[dim] > 0) box.offset += offsets[dim] * tensor.strides[dim];
  }
  if (!fits)
    throw MismatchError(
        fmt::format("a chunk of shape {} has no {} at {}", tensor.shape, sizes, offsets));
  return box;
}

Node* shard_value(Graph& graph, std::vector<Piece> pieces) {
  // Readers go through the keys in order, so each then reads front to back.
  std::ranges::stable_sort(pieces, {}, &Piece::key);
  Dict entries;
  for (const Piece& piece : pieces) {
    Node* value = piece.value;
    if (const auto* bytes = value->as<Bytes>()) {
      with_context([&] { return in_quotes(piece.key); }, [&] { check_saved_value(bytes->data); });
      value = graph.add(bytes_tensor(own(bytes->data)));
    }
    entries.pairs.emplace_back(graph.text(entry_name(piece.key, piece.offsets)), value);
  }
  return graph.add(std::move(entries));
}

}  // namespace tensorkeep::dcp
