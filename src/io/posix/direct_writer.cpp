#include "io/posix/direct_writer.hpp"

#include <unistd.h>

#include <algorithm>

namespace tensorkeep {

template <class Request>
std::size_t DirectWriter::timed(const Request& request) {
  constexpr std::chrono::duration<double> kLongEnoughToJudge{0.5};
  constexpr double kFastBytesPerSecond = 500e6;
  if (!usable_) return 0;
  const Clock::time_point start = Clock::now();
  const ssize_t moved = request();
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

std::size_t DirectWriter::read(std::uint64_t offset, std::span<std::byte> out) {
  return timed(
      [&] { return ::pread(file_.get(), out.data(), out.size(), static_cast<off_t>(offset)); });
}

std::size_t DirectWriter::write(std::uint64_t offset, std::span<const std::byte> bytes) {
  return timed([&] {
    return ::pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
  });
}

}  // namespace tensorkeep
