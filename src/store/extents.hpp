#pragma once

#include <condition_variable>
#include <deque>

#include "store/pack.hpp"

namespace tensorkeep::store {

/// Reads the records of one value in runs of neighbours. One by one, each would cost a request to a
/// server, or a disk's sector however small it is. Any number of threads may use it.
class Extents {
 public:
  /// `links` are all that will be read, in that order, and as often.
  explicit Extents(const std::vector<Link>& links);

  struct Bytes {
    std::shared_ptr<const std::string> owner;
    std::string_view record;
  };

  /// Of one of those links. Throws CorruptError if it is beyond repair.
  Bytes read(const Link& link);

 private:
  struct Extent {
    const Pack* pack;
    std::uint64_t begin;
    std::uint64_t end;
    std::size_t uses = 0;
    std::size_t reads = 0;
    std::size_t rank = 0;  ///< In `order_`.
    bool is_in_flight = false;
    bool was_fetched = false;
    std::shared_ptr<const std::string> bytes{};
  };
  using Guard = std::unique_lock<std::mutex>;

  Extent& extent_of(const Link& link);
  std::shared_ptr<const std::string> take(Extent& extent);
  Extent* worth_fetching_after(const Extent& extent) const;
  std::shared_ptr<const std::string> fetch(Extent& extent, Guard& guard);
  void drop(Extent& extent);

  std::map<std::pair<PackId, std::uint64_t>, Extent> extents_;  ///< By their pack and start.
  std::vector<Extent*> order_;                                  ///< By their first use.
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Extent*> held_;  ///< Oldest first.
  std::uint64_t held_bytes_ = 0;
};

}  // namespace tensorkeep::store
