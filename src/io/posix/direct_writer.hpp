#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>

#include "io/posix/platform.hpp"

namespace tensorkeep {

/// A file's second descriptor, for writes that bypass the page cache.
///
/// On a fast disk, filling the cache costs more than the transfer itself. On a slow one it costs
/// nothing by comparison and spares the next reader the wait, so direct I/O is given up there.
class DirectWriter {
 public:
  /// Smaller files go through the cache.
  static constexpr std::uint64_t kSmallestFile = std::uint64_t{32} << 20;

  explicit DirectWriter(const platform::Descriptor& file)
      : file_(platform::reopen_direct(file)), usable_(static_cast<bool>(file_)) {}

  /// Makes one aligned request, and returns the bytes written. After a failure, or once the disk
  /// has proved slow, it returns 0: the ordinary descriptor then does the work, and reports the
  /// error if it is a real one.
  std::size_t write(std::uint64_t offset, std::span<const std::byte> bytes);

 private:
  using Clock = std::chrono::steady_clock;

  platform::Descriptor file_;
  std::atomic<bool> usable_;
  std::mutex mutex_;
  std::uint64_t bytes_ = 0;
  Clock::duration busy_{};  ///< Time with at least one request in flight.
  Clock::time_point last_end_;
};

}  // namespace tensorkeep
