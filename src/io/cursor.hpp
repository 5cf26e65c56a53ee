#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/little_endian.hpp"
#include "io/source.hpp"

namespace tensorkeep {

/// Reads a Source front to back through a buffer. Reading past the end throws CorruptError.
class Cursor {
 public:
  /// It reads up to `most_ahead` bytes at a time.
  explicit Cursor(const Source& source, std::size_t most_ahead = std::size_t{256} << 10)
      : source_(source), most_ahead_(most_ahead), ahead_(most_ahead) {}

  Access access() const { return source_.access(); }
  std::uint64_t position() const { return buffer_start_ + used_; }

  std::uint64_t remaining() const { return source_.size() - position(); }

  template <std::integral T>
  T number() {
    if (buffer_.size() - used_ < sizeof(T)) refill(sizeof(T));
    used_ += sizeof(T);
    return get<T>(buffer_, used_ - sizeof(T));
  }

  void require(std::uint64_t count) const { source_.require(position(), count); }

  /// The bytes that are at hand, at least `count`, without moving on. Any other call ends them.
  std::string_view peek(std::size_t count) {
    if (buffer_.size() - used_ < count) refill(count);
    return std::string_view(buffer_).substr(used_);
  }

  void read(std::span<std::byte> out);
  std::string bytes(std::uint64_t count);
  void skip(std::uint64_t count) {
    if (count > buffer_.size() - used_) return skip_past_buffer(count);
    used_ += count;
  }

  /// The bytes up to the next newline, which is skipped.
  std::string line();

 private:
  void skip_past_buffer(std::uint64_t count);
  void refill(std::size_t at_least);

  const Source& source_;
  std::size_t most_ahead_;
  std::size_t ahead_;
  std::string buffer_;
  std::uint64_t buffer_start_ = 0;
  std::size_t used_ = 0;
};

}  // namespace tensorkeep
