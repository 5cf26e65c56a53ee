#include <fmt/format.h>
#include <fnmatch.h>

#include <random>
#include <set>

#include "folders/dcp.hpp"
#include "formats/torch/loadable.hpp"
#include "io/parallel.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep::dcp {
namespace {

using Names = std::vector<std::string>;

bool is_like(const std::string& name, const std::string& pattern) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool is_own_shard_name(const std::string& name) {
  return is_like(name, "shard-[0-9]*[0-9]-" + std::string(16, '?') + ".safetensors");
}

void remove_all(const Directory& folder, const Names& names) {
  parallel_for(names.size(), worker_count(Access::Latent),
               [&](std::size_t i, Buffer&) { folder.remove(names[i]); });
}

/// None if the catalog cannot be read, so that any shard may belong to it.
std::optional<std::set<std::string>> committed_shards(const Directory& folder) {
  if (!folder.status(kCatalogName)) return std::set<std::string>();
  try {
    const Names files = read_catalog(*folder.open(kCatalogName), true).files;
    return std::set(files.begin(), files.end());
  } catch (const Error&) {
    return std::nullopt;
  }
}

void require_present(const Directory& folder, const Names& shards) {
  const Names listed = folder.list();
  const std::set<std::string_view> present(listed.begin(), listed.end());
  for (const std::string& name : shards) {
    // A network file system may list from a cache, so opening has the last word.
    if (present.contains(name)) continue;
    try {
      folder.open(name);
    } catch (const std::filesystem::filesystem_error&) {
      throw UnsavableError(
          fmt::format("the coordinator cannot see shard {}, which a rank wrote", in_quotes(name)),
          "All ranks must save to one shared folder, and no other job may at the same time");
    }
  }
}

}  // namespace

std::string write_shard(const Directory& folder, int rank, Graph& graph,
                        std::vector<Piece> pieces) {
  std::random_device random;
  const std::string name =
      fmt::format("shard-{:05}-{:08x}{:08x}.safetensors", rank, random(), random());
  write_file(*shard_value(graph, std::move(pieces)), Format::Safetensors, [&] {
    folder.make();
    return folder.create(name, Directory::Creation::Replace);
  });
  return name;
}

bool is_shard_name(const std::string& name) {
  return is_own_shard_name(name) || is_like(name, "__[0-9]*_[0-9]*.distcp");
}

Names begin_save(const Directory& folder) {
  Names shards = folder.list();
  std::erase_if(shards, std::not_fn(is_shard_name));
  if (shards.empty()) return shards;
  const std::optional<std::set<std::string>> committed = committed_shards(folder);
  Names old;
  Names uncommitted;
  for (std::string& name : shards) {
    const bool is_uncommitted = committed && is_own_shard_name(name) && !committed->contains(name);
    (is_uncommitted ? uncommitted : old).push_back(std::move(name));
  }
  remove_all(folder, uncommitted);
  return old;
}

void commit(const Directory& folder, Catalog catalog, const Names& old_shards) {
  const Names shards = catalog.files;
  const std::string text = as_unsavable([&] { return write_catalog(std::move(catalog)); });
  require_present(folder, shards);
  folder.make();
  write_whole(*folder.create(kCatalogName, Directory::Creation::Replace), text);
  require_present(folder, shards);  // Another job may have begun to save in between.
  remove_all(folder, old_shards);
}

}  // namespace tensorkeep::dcp
