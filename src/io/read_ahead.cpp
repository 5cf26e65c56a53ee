#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>

#include "io/parallel.hpp"
#include "io/scratch_region.hpp"
#include "tensorkeep/io.hpp"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kSmallestRequest = std::uint64_t{256} << 10;
constexpr std::uint64_t kLargestRequest = std::uint64_t{32} << 20;
constexpr int kMostRequestsAhead = 4;

class ReadAhead final : public Source {
 public:
  explicit ReadAhead(SourcePtr source) : source_(std::move(source)), kept_(source_->size()) {}

  std::uint64_t size() const override { return source_->size(); }
  Access access() const override { return source_->access(); }
  std::string version() const override { return source_->version(); }

 private:
  using Guard = std::unique_lock<std::mutex>;

  /// A range that has been asked for.
  struct Request {
    std::uint64_t end;
    bool has_arrived = false;
  };

  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    for (Guard guard(mutex_); kept_.is_ours();) {
      const Request* request = request_with(offset);
      if (request && request->has_arrived) {
        out = out.first(std::min<std::uint64_t>(out.size(), request->end - offset));
        guard.unlock();
        return kept_.read(offset, out);
      }
      if (is_full_) break;
      if (!request) {
        fetch(offset, std::max<std::uint64_t>(out.size(), request_size_at(offset)), guard);
      } else if (const std::optional<std::uint64_t> next = worth_fetching_after(offset)) {
        fetch(*next, request_size_at(*next), guard);
      } else {
        wait_a_moment(guard);
      }
    }
    source_->read(offset, out);
    return out.size();
  }

  const Request* request_with(std::uint64_t offset) const {
    const auto after = requests_.upper_bound(offset);
    if (after == requests_.begin() || std::prev(after)->second.end <= offset) return nullptr;
    return &std::prev(after)->second;
  }

  /// How far back from `offset` nearly everything has been asked for. Any more is as good as
  /// enough.
  std::uint64_t run_before(std::uint64_t offset) const {
    constexpr std::uint64_t kEnough = 2 * kMostRequestsAhead * kLargestRequest;
    std::uint64_t start = offset;
    for (auto request = std::make_reverse_iterator(requests_.lower_bound(offset));
         request != requests_.rend() && request->second.end + kSmallestRequest / 4 >= start &&
         offset - start < kEnough;
         ++request) {
      start = request->first;
    }
    return offset - start;
  }

  // So a reader that stops has been sent little more than it has read.
  std::uint64_t request_size_at(std::uint64_t offset) const {
    return std::clamp(run_before(offset) / 2, kSmallestRequest, kLargestRequest);
  }

  /// Where a thread that would wait for `offset` had better make the next request.
  std::optional<std::uint64_t> worth_fetching_after(std::uint64_t offset) const {
    std::uint64_t next = offset;
    while (const Request* request = request_with(next)) next = request->end;
    const bool is_near = next - offset < run_before(offset) / 2;
    return next < size() && is_near && in_flight_ < kMostRequestsAhead ? std::optional(next)
                                                                       : std::nullopt;
  }

  void wait_a_moment(Guard& guard) const {
    arrived_.wait_for(guard, std::chrono::milliseconds(50));
    guard.unlock();
    InterruptScope::poll();
    guard.lock();
  }

  void fetch(std::uint64_t offset, std::uint64_t count, Guard& guard) const {
    const auto following = requests_.upper_bound(offset);
    const std::uint64_t limit = following == requests_.end() ? size() : following->first;
    const std::uint64_t end = std::min(limit, offset + std::min(count, kLargestRequest));
    requests_[offset] = {end};
    ++in_flight_;
    guard.unlock();
    bool is_kept = false;
    std::exception_ptr failure;
    try {
      Buffer buffer;
      const auto bytes = buffer.take(end - offset);
      source_->read(offset, bytes);
      is_kept = kept_.write(offset, bytes);
    } catch (...) {
      failure = std::current_exception();
    }
    guard.lock();
    --in_flight_;
    requests_[offset].has_arrived = true;
    if (!is_kept) requests_.erase(offset);
    arrived_.notify_all();
    if (failure) std::rethrow_exception(failure);
    is_full_ |= !is_kept;
  }

  SourcePtr source_;
  ScratchRegion kept_;
  mutable std::mutex mutex_;
  mutable std::condition_variable arrived_;
  mutable std::map<std::uint64_t, Request> requests_;  ///< By their start. They do not overlap.
  mutable int in_flight_ = 0;
  mutable bool is_full_ = false;  ///< Then reads go straight to the source.
};

}  // namespace

SourcePtr read_ahead(SourcePtr source) {
  try {
    return std::make_shared<ReadAhead>(source);
  } catch (const std::filesystem::filesystem_error&) {
    return source;  // There is no folder for temporary files.
  }
}

}  // namespace tensorkeep
