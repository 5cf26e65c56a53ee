#include "io/posix/direct_writer.hpp"

#include <unistd.h>

#include <algorithm>

namespace tensorkeep {

std::size_t DirectWriter::write(std::uint64_t offset, std::span<const std::byte> bytes) {
  constexpr std::chrono::duration<double> kLongEnoughToJudge{0.5};
  constexpr double kFastBytesPerSecond = 500e6;
  if (!usable_) return 0;
  const Clock::time_point start = Clock::now();
  const ssize_t moved =
      ::pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
  if (moved < 0) {
    usable_ = false;
    return 0;
  }
  const std::scoped_lock lock(mutex_);
  const Clock::time_point end = Clock::now();
  busy_ += end - std::max(start, last_end_);
  last_end_ = end;
  bytes_ += static_cast<std::uint64_t>(moved);
  const std::chrono::duration<double> busy = busy_;
  if (busy > kLongEnoughToJudge &&
      static_cast<double>(bytes_) < kFastBytesPerSecond * busy.count()) {
    usable_ = false;
  }
  return static_cast<std::size_t>(moved);
}

}  // namespace tensorkeep
