#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/posix/lock.hpp"
#include "store/manifest.hpp"

// The files of a store, and the rules that let processes share them:
//
// 1. A pack is on disk before any manifest names it, and a manifest is gone from the disk before
//    any pack that it names. So a crash at any point leaves at most unused files.
// 2. Files appear in and vanish from the store only under its lock, which is never held for long.
// 3. Whoever reads a pack, or means to name it in a new manifest, holds a shared lock on it. A pack
//    is removed only if it can be locked exclusively and no manifest names it.
namespace tensorkeep::store {

/// The name of a manifest.
struct StepFile {
  std::uint64_t sequence;  ///< Counts saves, and so says which is the latest.
  std::int64_t step;

  auto operator<=>(const StepFile&) const = default;
};

class Folder {
 public:
  /// Makes the store if there is none. Throws FormatError if it is of another version.
  explicit Folder(const std::filesystem::path& path);

  static bool is_store(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path steps_path() const { return path_ / "steps"; }
  std::filesystem::path packs_path() const { return path_ / "packs"; }
  std::filesystem::path path_of(const StepFile& file) const;
  std::filesystem::path path_of(PackId pack) const;
  /// "FOLDER@STEP", for messages.
  std::string label_of(std::int64_t step) const;

  FileLock lock() const { return FileLock::exclusive(path_ / "lock"); }

  /// Every manifest, oldest first. A crash can leave a step's old one beside its replacement.
  std::vector<StepFile> all_step_files() const;
  /// The newest manifest of each step, oldest first.
  std::vector<StepFile> step_files() const;
  std::optional<StepFile> find(std::int64_t step) const;

  /// The manifest's bytes, or none if it has been removed.
  std::optional<std::string> read(const StepFile& file) const;

  std::map<PackId, std::uint64_t> pack_sizes() const;

 private:
  std::filesystem::path path_;
};

}  // namespace tensorkeep::store
