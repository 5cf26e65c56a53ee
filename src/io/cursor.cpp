#include "io/cursor.hpp"

#include <algorithm>
#include <utility>

#include "io/parallel.hpp"

namespace tensorkeep {

void Cursor::refill(std::size_t at_least) {
  InterruptScope::poll();
  buffer_start_ = position();
  source_.require(buffer_start_, at_least);
  // The unread tail is kept, because some sources are slow to step back.
  buffer_.erase(0, used_);
  used_ = 0;
  const std::uint64_t from = buffer_start_ + buffer_.size();
  const std::size_t count = std::min<std::uint64_t>(ahead_, source_.size() - from);
  buffer_.resize(buffer_.size() + count);
  source_.read(from, std::as_writable_bytes(std::span(buffer_)).last(count));
  ahead_ = std::min(2 * ahead_, most_ahead_);
}

void Cursor::read(std::span<std::byte> out) {
  require(out.size());
  const std::size_t have = buffer_.copy(reinterpret_cast<char*>(out.data()), out.size(), used_);
  used_ += have;
  if (have == out.size()) return;
  source_.read(position(), out.subspan(have));
  skip(out.size() - have);
}

std::string Cursor::bytes(std::uint64_t count) {
  if (count <= buffer_.size() - used_)
    return {&buffer_[std::exchange(used_, used_ + count)], count};
  require(count);
  std::string result(count, '\0');
  read(std::as_writable_bytes(std::span(result)));
  return result;
}

void Cursor::skip_past_buffer(std::uint64_t count) {
  require(count);
  // What follows one long string is often the head of another.
  constexpr std::size_t kPage = 4096;
  if (source_.access() == Access::Parallel) ahead_ = kPage;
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
