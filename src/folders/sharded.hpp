#pragma once

#include <string>
#include <vector>

#include "formats/registry.hpp"

// A state dict in several files, with a JSON index whose "weight_map" says which holds what.
namespace tensorkeep {

constexpr std::string_view kIndexSuffix = ".index.json";

/// Of our additions to an index.
constexpr int kIndexVersion = 1;

/// Throws FormatError if an index of this size is past the limit.
void check_index_size(std::uint64_t size);

/// Whether it is a dict, and could be a shard.
bool has_text_keys(const Dict* dict);

/// The state dict of all the shards that an index lists, which must be inside `folder`.
File read_sharded(const Source& index, const Directory& folder, const ReadOptions& options);

/// The names of the files that an index lists.
std::vector<std::string> shards_in_index(const Source& index);

/// A name that is missing from a series such as "model-00001-of-00003.safetensors", if any is.
std::optional<std::string> find_missing_shard(const std::vector<std::string>& files);

/// The checkpoint or the index among the files of a model's folder. Throws if there are several, or
/// if there is only a part of one.
std::optional<std::string> find_model_file(const std::vector<std::string>& files);

/// The same, but only under a name that transformers, PEFT or diffusers looks for.
std::optional<std::string> find_named_model_file(const std::vector<std::string>& files);

/// Writes any value as the one file `name`, and then removes the shards of that name and their
/// index.
void write_unsharded(Node& root, const Directory& folder, const std::string& name, Format format,
                     const Metadata& metadata);

/// Writes a state dict in shards of at most `shard_bytes`, if its tensors allow, named after `name`
/// as transformers names them. One shard is just `name`. A checkpoint that is there already stays
/// whole until the new index is in place, and is then removed. Returns the names written.
std::vector<std::string> write_sharded(Graph& graph, const Directory& folder,
                                       const std::string& name, Format format,
                                       std::uint64_t shard_bytes, const Metadata& metadata);

}  // namespace tensorkeep
