#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/file.hpp"

namespace tensorkeep {

using Metrics = std::map<std::string, double>;

enum class Goal : std::uint8_t { Min, Max };

struct KeepBest {
  std::string metric;
  Goal goal = Goal::Min;
  std::size_t count = 1;
};

/// Which steps to keep: those that either rule names, and always the latest. With no rule, or until
/// some step has the metric, all of them.
struct Retention {
  std::optional<std::size_t> keep_last{};
  std::optional<KeepBest> keep_best{};
};

struct SaveOptions {
  Metrics metrics{};
  bool overwrite = false;   ///< Without it, saving a step that exists fails with EEXIST.
  bool background = false;  ///< Return once the tensors are copied, and write on another thread.
};

struct StepInfo {
  std::int64_t step = 0;
  Metrics metrics{};
  std::uint64_t logical_bytes = 0;  ///< About what it would take as a plain file.
  std::uint64_t stored_bytes = 0;   ///< Of what no step before it in the log uses.
  std::string damage{};             ///< Why its manifest cannot be read, if it cannot.
};

struct PruneReport {
  std::vector<std::int64_t> removed{};
  std::vector<std::int64_t> kept{};
  std::uint64_t bytes_before = 0;
  std::uint64_t bytes_after = 0;  ///< In a dry run, an estimate.
};

struct StepDamage {
  std::int64_t step;
  std::string cause;
};

/// A run's checkpoints in one folder: lossless, deduplicated and compressed.
///
/// Any number of threads and processes may use a folder at once. "Latest" means last saved, so a
/// run that rolls back goes on from there. Every member first waits for this object's background
/// save, and throws if that failed. A step that is absent fails with ENOENT.
class Store {
 public:
  /// Makes the store if the folder has none. `retention` is applied after each save.
  explicit Store(const std::filesystem::path& folder, Retention retention = {});
  /// In a place without locks, a store can be read, but not changed.
  explicit Store(DirectoryPtr folder, Retention retention = {});
  Store(Store&&) noexcept;
  Store& operator=(Store&&) noexcept;
  /// Finishes a background save. Call wait() first to learn whether it failed.
  ~Store();

  static bool exists(const std::filesystem::path& folder);
  static bool exists(const Directory& folder);

  /// `step` may not be negative. Unless it is in the background, the step is on disk on return.
  void save(std::int64_t step, const Graph& graph, const SaveOptions& options = {});

  /// The first half of a background save, for a caller with a thread of its own: it checks the step
  /// and copies the tensors. The result does the rest, once, while the store is still there.
  std::function<void()> prepare(std::int64_t step, const Graph& graph,
                                const SaveOptions& options = {}) const;

  /// The latest step by default. Pruning spares its data for as long as its storages live. Damage
  /// is a CorruptError, here or when reading, that names the newest step without any.
  File load(std::optional<std::int64_t> step = std::nullopt) const;

  /// In ascending order.
  std::vector<std::int64_t> steps() const;

  /// In the order in which they were saved.
  std::vector<StepInfo> log() const;

  /// The step with the best value, the earliest of equals. A NaN is never best.
  std::optional<std::int64_t> best(const std::string& metric, Goal goal = Goal::Min) const;

  /// Reads all of the data of one step or of all, and lists each that damage reaches.
  std::vector<StepDamage> verify(std::optional<std::int64_t> step = std::nullopt) const;

  /// Removes steps and frees what no step uses. If a step to be kept is damaged, it throws
  /// CorruptError and changes nothing.
  PruneReport prune(const Retention& retention, bool dry_run = false);

  /// Waits for the background save. Its failure is thrown once.
  void wait() const;

  /// Waits, and leaves a failure for the next call.
  void settle() const;

  /// Waits, and frees the memory that background saves reuse. The store stays usable.
  void close();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace tensorkeep
