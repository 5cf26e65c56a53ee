#include "store/extents.hpp"

#include <utility>

#include "io/parallel.hpp"

namespace tensorkeep::store {
namespace {

constexpr std::uint64_t kLocalExtent = std::uint64_t{512} << 10;
constexpr std::uint64_t kRemoteExtent = std::uint64_t{2} << 20;
/// An extent goes once all its records have been read. This is for readers that skip some.
constexpr std::uint64_t kMostHeldBytes = std::uint64_t{128} << 20;
constexpr std::size_t kMostAhead = 16;

}  // namespace

Extents::Extents(const std::vector<Link>& links) {
  std::vector<Link> sorted = links;
  std::ranges::sort(sorted, {}, &Link::ref);
  Extent* last = nullptr;
  for (const Link& link : sorted) {
    const std::uint64_t begin = link.record->offset;
    const std::uint64_t end = begin + link.record->size;
    const std::uint64_t longest = link.pack->is_local() ? kLocalExtent : kRemoteExtent;
    if (!last || last->pack != link.pack || begin > last->end + kSectorContent ||
        end - last->begin > longest) {
      last = &extents_.try_emplace({link.ref.pack, begin}, Extent{link.pack, begin, end})
                  .first->second;
    }
    last->end = end;
  }
  for (const Link& link : links) {
    Extent& extent = extent_of(link);
    if (extent.uses++ > 0) continue;
    extent.rank = order_.size();
    order_.push_back(&extent);
  }
}

Extents::Extent& Extents::extent_of(const Link& link) {
  return std::prev(extents_.upper_bound({link.ref.pack, link.record->offset}))->second;
}

Extents::Bytes Extents::read(const Link& link) {
  const Record& record = *link.record;
  Extent& extent = extent_of(link);
  try {
    const auto bytes = take(extent);
    return {bytes, std::string_view(*bytes).substr(record.offset - extent.begin, record.size)};
  } catch (const CorruptError&) {
    // The damage may be a neighbour's.
    const auto bytes = std::make_shared<std::string>();
    link.pack->read(record.offset, record.size, *bytes);
    return {bytes, *bytes};
  }
}

std::shared_ptr<const std::string> Extents::take(Extent& extent) {
  Guard guard(mutex_);
  while (extent.is_in_flight) {
    if (Extent* next = worth_fetching_after(extent)) {
      fetch(*next, guard);
      continue;
    }
    arrived_.wait_for(guard, std::chrono::milliseconds(50));
    guard.unlock();
    InterruptScope::poll();
    guard.lock();
  }
  const auto bytes = extent.bytes ? extent.bytes : fetch(extent, guard);
  if (++extent.reads % extent.uses == 0) drop(extent);
  return bytes;
}

/// A thread that would wait for a server had better make the next request.
Extents::Extent* Extents::worth_fetching_after(const Extent& extent) const {
  if (extent.pack->is_local()) return nullptr;
  const std::size_t end = std::min(order_.size(), extent.rank + kMostAhead);
  for (std::size_t rank = extent.rank + 1; rank < end; ++rank) {
    if (!order_[rank]->was_fetched) return order_[rank];
  }
  return nullptr;
}

std::shared_ptr<const std::string> Extents::fetch(Extent& extent, Guard& guard) {
  extent.is_in_flight = extent.was_fetched = true;
  const auto bytes = std::make_shared<std::string>();
  std::exception_ptr failure;
  guard.unlock();
  try {
    extent.pack->read(extent.begin, extent.end - extent.begin, *bytes);
  } catch (...) {
    failure = std::current_exception();
  }
  guard.lock();
  extent.is_in_flight = false;
  arrived_.notify_all();
  if (failure) std::rethrow_exception(failure);
  while (!held_.empty() && (held_bytes_ > kMostHeldBytes || !held_.front()->bytes)) {
    drop(*held_.front());
    held_.pop_front();
  }
  extent.bytes = bytes;
  held_.push_back(&extent);
  held_bytes_ += bytes->size();
  return bytes;
}

void Extents::drop(Extent& extent) {
  if (extent.bytes) held_bytes_ -= std::exchange(extent.bytes, nullptr)->size();
}

}  // namespace tensorkeep::store
