#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "store/manifest.hpp"
#include "tensorkeep/io.hpp"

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
  explicit Folder(DirectoryPtr root);

  static bool is_store(const Directory& folder);
  static bool is_own_subfolder(std::string_view name);
  /// Whether `name` is the subfolder for manifests, and has any.
  static bool holds_steps(const Directory& folder, const std::string& name);

  const Directory& steps() const { return *steps_; }
  const Directory& packs() const { return *packs_; }
  static std::string name_of(const StepFile& file);
  static std::string name_of(PackId pack);
  /// "FOLDER@STEP", or "FOLDER" without one, for messages.
  std::string label_of(std::optional<std::int64_t> step) const;

  std::unique_ptr<Lock> lock() const { return root_->lock("lock", Directory::Locking::Exclusive); }

  /// Throws before a save writes anything that it could not commit.
  void require_locks() const {
    if (!root_->guarantees().has_locks) lock();
  }

  /// Adds or replaces a manifest. Call it under the lock.
  void write(const StepFile& file, std::string_view bytes) const;

  /// Every manifest, oldest first. A crash can leave a step's old one beside its replacement.
  std::vector<StepFile> all_step_files() const;
  /// The newest manifest of each step, oldest first.
  std::vector<StepFile> step_files() const;
  std::optional<StepFile> find(std::int64_t step) const;

  /// The manifest's bytes, or none if it has been removed.
  std::optional<std::string> read(const StepFile& file) const;

  std::map<PackId, std::uint64_t> pack_sizes() const;

 private:
  DirectoryPtr root_;
  DirectoryPtr steps_;
  DirectoryPtr packs_;
};

}  // namespace tensorkeep::store
