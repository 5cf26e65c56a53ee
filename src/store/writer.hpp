#pragma once

#include "store/part_writer.hpp"

namespace tensorkeep::store {

using NamedValues = std::vector<std::pair<std::string, NewValue>>;

/// Whether a step that is there counts as saved after the new one. By default none does.
using IsLater = std::function<bool(const Step&)>;

/// Adds steps to a store, and remembers what it needs to add the next without a download. Every
/// member may be called from several threads at once.
class Writer {
 public:
  Writer(std::shared_ptr<const Folder> folder, const ChainLimits& limits)
      : folder_(std::move(folder)), limits_(limits) {}

  ChainLimits limits() const;
  void set_limits(const ChainLimits& limits);

  /// From now on it builds on nothing in this pack, which is damaged.
  void avoid(const PackId& id);

  /// Throws unless the step is new or may be overwritten.
  void check(const Index& index, std::int64_t number, const SaveOptions& options) const;

  /// Writes and commits a step. Returns the index that has it.
  IndexPtr save(std::int64_t number, const NamedValues& parts, const SaveOptions& options,
                const IsLater& is_later = {});

  /// The two halves of that, for parts that come from several processes. A part that is
  /// self-contained shares nothing with earlier steps, so no pruning can make it Outdated.
  WrittenPart write(const Index& index, const std::string& name, const NewValue& value,
                    bool is_self_contained);
  IndexPtr commit(const IndexPtr& index, Step step, const PackInfos& packs,
                  const SaveOptions& options, const IsLater& is_later = {}) const;

  /// The packs that it can read without a download.
  OpenPacks known_packs() const;

  /// For a part that has been written, or stored anew.
  void remember(const WrittenPart& written);

  /// Frees the temporary files of those.
  void forget();

 private:
  std::shared_ptr<const Folder> folder_;
  ChainLimits limits_;
  mutable std::mutex mutex_;
  std::set<PackId> avoided_;
  /// What the last two parts of each name need. The last may have failed to commit.
  std::map<std::string, std::array<OpenPacks, 2>> known_;
};

}  // namespace tensorkeep::store
