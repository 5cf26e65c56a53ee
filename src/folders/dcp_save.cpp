#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>

#include <chrono>
#include <random>
#include <set>
#include <sstream>

#include "base/limits.hpp"
#include "folders/dcp.hpp"
#include "formats/torch/loadable.hpp"
#include "io/parallel.hpp"
#include "tensorkeep/text.hpp"

// A shard that no catalog names is what a killed save left, or else what another job is about to
// commit. A job that would remove it first leaves a mark for it, and then looks for intents. A job
// that would commit it first leaves an intent that names it, and then looks for marks. So at least
// one of them sees the other, and gives way.
namespace tensorkeep::dcp {
namespace {

using Names = std::vector<std::string>;
using NameSet = std::set<std::string>;

constexpr std::string_view kMarkPrefix = ".discarded-";
constexpr std::string_view kIntentPrefix = ".committing-";

bool is_like(const std::string& name, const std::string& pattern) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool is_own_shard_name(const std::string& name) {
  return is_like(name, "shard-[0-9]*[0-9]-" + std::string(16, '?') + ".safetensors");
}

void for_each(const Names& names, const std::function<void(const std::string&)>& action) {
  parallel_for(names.size(), worker_count(Access::Latent),
               [&](std::size_t i, Buffer&) { action(names[i]); });
}

std::int64_t seconds_now() {
  return std::chrono::system_clock::to_time_t(std::chrono::system_clock::now());
}

std::string random_digits() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

/// None if the catalog cannot be read, so that any shard may belong to it.
std::optional<NameSet> committed_shards(const Directory& folder) {
  if (!folder.status(kCatalogName)) return NameSet();
  try {
    const Names files = read_catalog(*folder.open(kCatalogName), true).files;
    return NameSet(files.begin(), files.end());
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// Those that an intent names. It removes the intents of jobs that were killed long ago.
NameSet shards_being_committed(const Directory& folder) {
  constexpr std::int64_t kLongestCommitSeconds = 3600;
  NameSet shards;
  for (const std::string& name : folder.list()) {
    if (!name.starts_with(kIntentPrefix)) continue;
    const std::int64_t born = std::strtoll(name.c_str() + kIntentPrefix.size(), nullptr, 10);
    if (born < seconds_now() - kLongestCommitSeconds) {
      folder.remove(name);
      continue;
    }
    try {
      const SourcePtr intent = folder.open(name);
      std::istringstream lines(
          intent->read_string(0, std::min<std::uint64_t>(intent->size(), limits::kHeaderBytes)));
      for (std::string shard; std::getline(lines, shard);) shards.insert(shard);
    } catch (const std::filesystem::filesystem_error& error) {
      if (!is_missing(error)) throw;  // That commit is over, and the catalog shows how it ended.
    }
  }
  return shards;
}

std::string mark_of(const std::string& shard) { return std::string(kMarkPrefix) + shard; }

/// Removes those of `shards` that no job has committed or ever can.
void discard(const Directory& folder, Names shards) {
  for_each(shards, [&](const std::string& shard) {
    write_whole(*folder.create(mark_of(shard), Directory::Creation::Replace), "");
  });
  // In this order, since a job removes its intent after it has written the catalog.
  const NameSet spared = shards_being_committed(folder);
  const std::optional<NameSet> committed = committed_shards(folder);
  std::erase_if(shards, [&](const std::string& shard) {
    return !committed || committed->contains(shard) || spared.contains(shard);
  });
  for_each(shards, [&](const std::string& shard) {
    folder.remove(shard);
    folder.remove(mark_of(shard));
  });
}

NameSet names_in(const Directory& folder) {
  const Names names = folder.list();
  return {names.begin(), names.end()};
}

/// In two listings, since a mark is removed after its shard.
void require_kept(const Directory& folder, const Names& shards) {
  const NameSet marks = names_in(folder);
  const NameSet present = names_in(folder);
  for (const std::string& shard : shards) {
    // A network file system may list from a cache, so a look at the file has the last word.
    if (!marks.contains(mark_of(shard)) && (present.contains(shard) || folder.status(shard)))
      continue;
    throw UnsavableError(
        fmt::format("the coordinator cannot see shard {}, or another job has discarded it",
                    in_quotes(shard)),
        "All ranks must save to one shared folder, and no other job may at the same time");
  }
}

}  // namespace

std::string write_shard(const Directory& folder, int rank, Graph& graph,
                        std::vector<Piece> pieces) {
  const std::string name = fmt::format("shard-{:05}-{}.safetensors", rank, random_digits());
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
  const NameSet names = names_in(folder);
  if (names.empty()) return {};
  folder.remove_abandoned();
  const std::optional<NameSet> committed = committed_shards(folder);
  Names old;
  Names uncommitted;
  for (const std::string& name : names) {
    if (name.starts_with(kMarkPrefix)) {
      const std::string shard = name.substr(kMarkPrefix.size());
      if (is_own_shard_name(shard) && !folder.status(shard)) folder.remove(name);
    } else if (is_shard_name(name)) {
      const bool is_old = !committed || committed->contains(name) || !is_own_shard_name(name);
      (is_old ? old : uncommitted).push_back(name);
    }
  }
  if (!uncommitted.empty()) discard(folder, std::move(uncommitted));
  return old;
}

void commit(const Directory& folder, Catalog catalog, const Names& old_shards) {
  const Names shards = catalog.files;
  const std::string text = as_unsavable([&] { return write_catalog(std::move(catalog)); });
  const std::string intent = fmt::format("{}{}-{}", kIntentPrefix, seconds_now(), random_digits());
  folder.make();
  write_whole(*folder.create(intent, Directory::Creation::Replace),
              fmt::format("{}", fmt::join(shards, "\n")));
  try {
    require_kept(folder, shards);
  } catch (const std::runtime_error&) {
    folder.remove(intent);
    throw;
  }
  // If this fails, the intent stays, because the server may still carry the write out.
  write_whole(*folder.create(kCatalogName, Directory::Creation::Replace), text);
  folder.remove(intent);
  for_each(old_shards, [&](const std::string& shard) { folder.remove(shard); });
}

}  // namespace tensorkeep::dcp
