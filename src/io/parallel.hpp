#pragma once

#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <functional>
#include <memory>
#include <span>

#include "tensorkeep/storage.hpp"

namespace tensorkeep {

/// The most bytes that one worker moves at a time.
constexpr std::size_t kChunkBytes = std::size_t{4} << 20;

/// Reusable memory, aligned for direct I/O.
class Buffer {
 public:
  /// `size` bytes of unspecified content, valid until the next call.
  std::span<std::byte> take(std::size_t size);

 private:
  struct Release {
    std::size_t size;
    void operator()(std::byte* memory) const;
  };
  std::unique_ptr<std::byte, Release> memory_{nullptr, Release{0}};
};

/// While it lives, long operations on this thread call `check` now and then. It stops them by
/// throwing, which leaves every destination file as it was.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> check);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

  /// Runs this thread's check, if it has one and has not run it in the last few milliseconds.
  static void poll();
  /// Runs it regardless of when it last ran.
  static void poll_now();

 private:
  std::function<void()> check_;
  std::chrono::steady_clock::time_point last_check_ = std::chrono::steady_clock::now();
  InterruptScope* outer_;
};

/// The more demanding of two ways to read.
inline Access combine(Access a, Access b) { return a < b ? b : a; }

/// How many threads suit `access`, within the CPU quota and TENSORKEEP_THREADS.
/// By default they are enough to keep a fast disk busy, and few enough that their buffers stay
/// small.
unsigned worker_count(Access access, unsigned most = 8);

/// Runs task(0) to task(count - 1), started in order, on the calling thread and up to
/// `workers - 1` others. Each worker passes its own buffer. After an exception no further task
/// starts, and the first is rethrown. No thread outlives the call, so it is safe after fork().
void parallel_for(std::size_t count, unsigned workers,
                  const std::function<void(std::size_t, Buffer&)>& task);

}  // namespace tensorkeep
