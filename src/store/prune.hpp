#pragma once

#include <chrono>

#include "store/writer.hpp"

namespace tensorkeep::store {

/// The steps that have a number for the metric, best first.
std::vector<std::int64_t> ranked(const Index& index, const std::string& metric, Goal goal);

/// Counts each file of packs/ for the first step that needs it.
class SizeCounter {
 public:
  explicit SizeCounter(const Index& index) : index_(index) {}

  std::uint64_t add(const Step& step);

 private:
  const Index& index_;
  std::set<PackId> packs_;
  std::set<std::uint64_t> version1_packs_;
};

struct Pruning {
  Retention retention{};
  std::set<std::int64_t> unwanted{};  ///< Whatever the retention says.
  /// No step above this one is removed, nor any above the latest.
  std::optional<std::int64_t> saved_step{};
  /// Read all that is kept first, and free all waste. Else it reads no data, unless the store is
  /// larger than its steps as plain files.
  bool is_thorough = false;
  bool is_dry_run = false;
  /// A pack that no index names is taken for a killed save's once it is this old. If its writer is
  /// alive after all, that saves again.
  std::chrono::seconds patience = std::chrono::hours(6);
};

/// Removes the steps that the retention does not keep, and frees their data. Throws CorruptError,
/// before any change, if the store is not whole or a step to be kept lacks a file.
PruneReport prune(const Folder& folder, Writer& writer, const Pruning& pruning);

}  // namespace tensorkeep::store
