#include "io/cursor.hpp"

#include <algorithm>

#include "io/parallel.hpp"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kBufferBytes = std::uint64_t{256} << 10;

}  // namespace

void Cursor::refill(std::size_t at_least) {
  InterruptScope::poll();
  buffer_start_ = position();
  source_.require(buffer_start_, at_least);
  // The unread tail is kept, because some sources are slow to step back.
  buffer_.erase(0, used_);
  used_ = 0;
  const std::uint64_t from = buffer_start_ + buffer_.size();
  buffer_ += source_.read_string(from, std::min(kBufferBytes, source_.size() - from));
}

std::string Cursor::bytes(std::uint64_t count) {
  source_.require(position(), count);
  std::string result = buffer_.substr(used_, count);
  used_ += result.size();
  if (const std::size_t have = result.size(); have < count) {
    result.resize(count);
    source_.read(position(), std::as_writable_bytes(std::span(result)).subspan(have));
    skip(count - have);
  }
  return result;
}

void Cursor::skip(std::uint64_t count) {
  if (count <= buffer_.size() - used_) {
    used_ += count;
    return;
  }
  source_.require(position(), count);
  buffer_start_ = position() + count;
  buffer_.clear();
  used_ = 0;
}

std::string Cursor::line() {
  std::string result;
  for (char next = number<char>(); next != '\n'; next = number<char>()) result += next;
  return result;
}

}  // namespace tensorkeep
