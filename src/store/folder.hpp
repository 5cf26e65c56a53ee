#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "store/index.hpp"
#include "store/parity.hpp"
#include "tensorkeep/io.hpp"

// The files of a store, and the protocol that lets any number of clients share them, on a disk or
// in a bucket. Nobody holds a lock, and no rule depends on a clock. The invariants are:
//
// 1. The store is what the index with the highest number says. A commit creates the next number,
//    and only if it is absent, so commits have one order and each builds on the one before.
// 2. An index is removed only once there is one kKeptIndexes above it. A client that has stalled
//    may create a number that was removed, so nobody believes an index that is so far behind.
// 3. Every pack that an index names was whole before that index was created.
// 4. An index names only packs that the one before it names, and new ones that its own writer made
//    and that were not born before the fence. So a pack that has been dropped, or that is behind
//    the fence and not named, will never be named again.
// 5. Only such packs are removed, and only once the index that shows it is durable.
// 6. A commit leaves a witness, an empty file with its number, once its index exists. So a witness
//    above every index shows that the newest index has been lost.
namespace tensorkeep::store {

constexpr std::uint64_t kKeptIndexes = 3;

/// A commit needs a pack that is gone, or that came too late. Nothing was changed.
class Outdated : public PathError {
 public:
  explicit Outdated(const std::string& store)
      : PathError("another process pruned what the step builds on. Save it again", store,
                  std::errc::resource_unavailable_try_again) {}
};

/// Every member may be called from several threads at once.
class Folder {
 public:
  /// Touches nothing.
  explicit Folder(DirectoryPtr root);

  static bool is_store(const Directory& folder);
  static bool is_own_subfolder(std::string_view name);
  /// Whether `name` is the subfolder for indexes, and has any, or manifests of version 1.
  static bool holds_steps(const Directory& folder, const std::string& name);

  const DirectoryPtr& root() const { return root_; }
  const Directory& steps() const { return *steps_; }
  const DirectoryPtr& packs() const { return packs_; }
  /// "FOLDER@STEP", or "FOLDER" without one, for messages.
  std::string label_of(std::optional<std::int64_t> step) const;

  /// The newest index, which is downloaded only if it has changed. A store of version 1 gets one
  /// made from its manifests, and a folder with no store an empty one.
  IndexPtr read() const;

  /// Throws if the place cannot keep invariant 1.
  void require_writable() const;

  /// read(), once the store has been made, or brought to this version.
  IndexPtr read_for_writing() const;

  /// Changes the steps or the fence, and returns false if there is nothing to do. It may be called
  /// again on a newer index, and then possibly on one that has its change already.
  using Change = std::function<bool(Index&)>;

  /// Commits a change to `start`, or to whatever has followed it, and returns the result. `added`
  /// are the packs that the caller has written. They are removed if it is sure that no index will
  /// name them, and so are the files that the commit has freed.
  IndexPtr commit(IndexPtr start, const Change& change, PackInfos added = {}) const;

  /// Removes files of packs/ that no index will ever name.
  void remove_packs(const std::vector<std::string>& names) const;

  /// The numbers of the indexes that are there, in ascending order.
  std::vector<std::uint64_t> list_indexes() const { return list().indexes; }
  static std::string index_name(std::uint64_t sequence);
  ProtectedFile open_index(std::uint64_t sequence) const;

  /// The file that says what the folder is, to people and to releases that know no index.
  bool has_sound_marker() const;
  void write_marker() const;

 private:
  enum class Outcome : std::uint8_t { Committed, Overtaken, Unknown };

  /// The numbers in steps/, in ascending order.
  struct Listing {
    std::vector<std::uint64_t> indexes{};
    std::vector<std::uint64_t> witnesses{};

    bool operator==(const Listing&) const = default;
  };

  Listing list() const;
  IndexPtr read_newest(const Listing& listed) const;
  IndexPtr read_index(std::uint64_t sequence) const;
  IndexPtr read_without_index() const;
  std::optional<std::string> read_marker() const;
  void remember(const IndexPtr& index, std::string version) const;
  bool create(const Index& index) const;
  Outcome publish(const IndexPtr& index) const;
  Outcome outcome_of(const Index& index) const;
  void tidy_up(const IndexPtr& index, const Listing& listed) const;
  void remove_freed(const Index& before, const Index& after, const PackInfos& added) const;

  DirectoryPtr root_;
  DirectoryPtr steps_;
  DirectoryPtr packs_;
  mutable std::mutex mutex_;
  mutable IndexPtr newest_;
  mutable std::string
      newest_version_;  ///< Of its file, since a store may be deleted and made anew.
  mutable std::atomic<bool> is_marked_ = false;
};

/// Throws PathError unless the index has the step, or without one any.
const Step& require_step(const Folder& folder, const Index& index,
                         std::optional<std::int64_t> number);

/// Runs `action`, and says of any failure what was `done` before it, if anything.
void after(const std::string& done, const std::function<void()>& action);

}  // namespace tensorkeep::store
