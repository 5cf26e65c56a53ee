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

namespace store {
struct Client;
}

using Metrics = std::map<std::string, double>;

enum class Goal : std::uint8_t { Min, Max };

struct KeepBest {
  std::string metric;
  Goal goal = Goal::Min;
  std::size_t count = 1;
};

/// Which steps to keep: those that either rule names, the latest, and any with a higher number than
/// that. With no rule, or until some step has the metric, all of them.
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
  std::string damage{};             ///< Why its metrics are unknown, if they are.
};

struct PruneReport {
  std::vector<std::int64_t> removed{};
  std::vector<std::int64_t> kept{};
  std::uint64_t bytes_before = 0;
  std::uint64_t bytes_after = 0;  ///< In a dry run, an estimate.
};

struct StepDamage {
  std::int64_t step = -1;  ///< One that does not load, or -1 if the damage is repairable.
  std::string cause;
  bool is_repairable = false;  ///< Parity makes up for it, so it costs no step.
};

struct RepairReport {
  std::vector<std::string> repaired{};  ///< Files, within the store.
  std::vector<StepDamage> lost{};
};

struct CopyReport {
  std::vector<std::int64_t> copied{};
  std::vector<std::int64_t> present{};  ///< They were there already, with the same content.
  std::uint64_t bytes = 0;              ///< That were sent.
  std::int64_t latest = 0;              ///< Of the store, afterwards.
  std::vector<std::string>
      skipped{};  ///< Checkpoints in a run's folder with no number in their name.
};

/// A run's checkpoints in one folder, on a disk or in a bucket: lossless, deduplicated, compressed,
/// and with parity against damage.
///
/// Any number of threads and processes may use a folder at once. "Latest" means last saved, so a
/// run that rolls back goes on from there. Every member first waits for this object's background
/// save, and throws if that failed. A step that is absent fails with ENOENT.
class Store {
 public:
  /// Nothing is made until the first save. `retention` is applied after each save.
  explicit Store(const std::filesystem::path& folder, Retention retention = {});
  /// In a place that cannot create a file exclusively, a store can be read, but not changed.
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
  /// and copies the tensors. The result does the rest, once.
  std::function<void()> prepare(std::int64_t step, const Graph& graph,
                                const SaveOptions& options = {}) const;

  /// The latest step by default. On a local disk its storages outlive pruning, and elsewhere they
  /// fail with ENOENT once the step is removed. Damage that parity cannot mend is a CorruptError,
  /// here or when reading, that names the newest good step.
  File load(std::optional<std::int64_t> step = std::nullopt) const;

  /// In ascending order.
  std::vector<std::int64_t> steps() const;

  /// In the order in which they were saved.
  std::vector<StepInfo> log() const;

  /// The step with the best value, the earliest of equals. A NaN is never best.
  std::optional<std::int64_t> best(const std::string& metric, Goal goal = Goal::Min) const;

  /// Adds metrics to a step, or replaces those of the same names. It removes nothing, and does not
  /// make the step the latest.
  void annotate(std::int64_t step, const Metrics& metrics);

  /// Removes the steps with higher numbers, for a run that rolls back. Returns them in order.
  std::vector<std::int64_t> discard_after(std::int64_t step);

  /// Reads all of the data of one step or of all. It lists each step that does not load, and each
  /// file that needs repair. A store that is only half there is a CorruptError.
  std::vector<StepDamage> verify(std::optional<std::int64_t> step = std::nullopt) const;

  /// Rewrites each file whose damage parity makes up for.
  RepairReport repair();

  /// Saves the steps of `source` here in their order, or just `step`, with their metrics. Data that
  /// is here already is not sent. Another step of the same number fails with EEXIST before anything
  /// is copied, unless `overwrite`, which also replaces those that are damaged here. It applies no
  /// retention.
  CopyReport copy_from(const Store& source, std::optional<std::int64_t> step = std::nullopt,
                       bool overwrite = false);

  /// Removes steps and frees what no step uses. If a step to be kept is damaged, it throws
  /// CorruptError and changes nothing.
  PruneReport prune(const Retention& retention, bool dry_run = false);

  /// Waits for the background save. Its failure is thrown once.
  void wait() const;

  /// Waits, and leaves a failure for the next call.
  void settle() const;

  /// Waits, and frees the memory and temporary files that saves reuse. The store stays usable.
  void close();

  /// For this library's own front ends.
  std::shared_ptr<store::Client> client() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// Saves a run's checkpoints in the order of the steps in their names. An input is a file, a folder
/// such as "checkpoint-500", which is kept whole, or a folder of those. It leaves them as they are.
/// Steps that the store has are treated as in Store::copy_from().
CopyReport import_steps(const std::vector<Address>& inputs, Store& store, bool overwrite = false);

}  // namespace tensorkeep
