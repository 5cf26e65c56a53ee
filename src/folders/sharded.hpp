#pragma once

#include <filesystem>
#include <vector>

#include "formats/registry.hpp"

// A state dict in several files, with a JSON index whose "weight_map" says which holds what.
namespace tensorkeep {

constexpr std::string_view kIndexSuffix = ".index.json";

/// Whether a file that starts with `head` may be an index.
bool is_index_start(std::string_view head);

/// The state dict of all the shards that an index lists, which must be inside `folder`.
File read_sharded(const Source& index, const Directory& folder, bool verify);

/// The names of the files that an index lists.
std::vector<std::string> shards_in_index(const Source& index);

/// A name that is missing from a series such as "model-00001-of-00003.safetensors", if any is.
std::optional<std::string> find_missing_shard(const std::vector<std::string>& files);

/// The checkpoint or the index among the files of a model's folder. Throws if there are several, or
/// if there is only a part of one.
std::optional<std::string> find_model_file(const std::vector<std::string>& files);

/// Writes a state dict in shards of at most `shard_bytes`, if its tensors allow, named after `path`
/// as transformers names them. One shard is just `path`. A checkpoint that is there already stays
/// whole until the new index is on disk, and is then removed. Returns the files written.
std::vector<std::filesystem::path> write_sharded(Graph& graph, const std::filesystem::path& path,
                                                 Format format, std::uint64_t shard_bytes,
                                                 const Metadata& metadata);

}  // namespace tensorkeep
