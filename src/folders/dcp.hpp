#pragma once

#include <span>

#include "folders/dcp_catalog.hpp"
#include "formats/registry.hpp"
#include "tensorkeep/io.hpp"

// A torch.distributed.checkpoint folder: a catalog, and the shards that the ranks wrote.

namespace tensorkeep::dcp {

/// A checkpoint whose shards are opened when they are needed, as files or else as values.
struct Checkpoint {
  Catalog catalog;
  std::function<SourcePtr(const std::string& shard)> open_file{};
  std::function<File(const std::string& shard)> open_value{};
};

/// Throws if the folder has no catalog. The result must not outlive it.
Checkpoint open_checkpoint(const Directory& folder, bool verify);

struct ChunkOf {
  const Item* item;
  const Chunk* chunk;
};

/// A File whose root is a List with a node for each chunk: Bytes for a value, and else a Tensor of
/// the chunk's shape, which is read on demand. Only the shards that hold them are opened.
File open_chunks(const Checkpoint& checkpoint, std::span<const ChunkOf> chunks, bool verify);

/// A box of a plain tensor. Throws MismatchError unless it lies inside.
Tensor narrow(const Tensor& tensor, const Shape& offsets, const Shape& sizes);

/// The whole checkpoint as one nested state dict, whose tensors are put together as they are read.
File merge(const Checkpoint& checkpoint, bool verify);

inline File read_merged(const Directory& folder, bool verify) {
  return merge(open_checkpoint(folder, verify), verify);
}

/// What one rank has of an item: a Tensor, or Bytes.
struct Piece {
  std::string key;
  Shape offsets;
  Node* value;
};

Tensor bytes_tensor(const StoragePtr& bytes);

/// The value of a shard with these pieces of `graph`.
Node* shard_value(Graph& graph, std::vector<Piece> pieces);

/// Writes pieces of `graph` to a shard with a name that no file has, and returns that.
std::string write_shard(const Directory& folder, int rank, Graph& graph, std::vector<Piece> pieces);

/// Whether we or the stock writer would give a shard this name.
bool is_shard_name(const std::string& name);

/// Whether it is the name of a shard or of the catalog.
inline bool is_own_file(const std::string& name) {
  return name == kCatalogName || is_shard_name(name);
}

/// Before any rank writes. It removes the shards of ours that no catalog names, which fails the
/// save of any other job that has not begun to commit them. Returns those of the old checkpoint.
std::vector<std::string> begin_save(const Directory& folder);

/// Makes the folder hold `catalog`, whose shards must be there, and then removes `old_shards`.
void commit(const Directory& folder, Catalog catalog, const std::vector<std::string>& old_shards);

}  // namespace tensorkeep::dcp
