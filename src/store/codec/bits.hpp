#pragma once

#include <bit>
#include <string>
#include <string_view>

#include "store/codec/words.hpp"

// Streams of bits, lowest first, and Rice codes in them.
namespace tensorkeep::store {

class BitWriter {
 public:
  explicit BitWriter(std::string& out) : out_(out) {}

  /// The lowest `count` bits, which are at most 32.
  void put(std::uint64_t value, unsigned count) {
    pending_ |= (value & ((std::uint64_t{1} << count) - 1)) << used_;
    used_ += count;
    if (used_ < 32) return;
    out_.append(reinterpret_cast<const char*>(&pending_), 4);
    pending_ >>= 32;
    used_ -= 32;
  }

  /// That many zeros, and a one.
  void put_unary(std::uint32_t value) {
    for (; value >= 32; value -= 32) put(0, 32);
    put(std::uint64_t{1} << value, value + 1);
  }

  void put_rice(std::uint32_t value, unsigned low_bits) {
    put_unary(value >> low_bits);
    put(value, low_bits);
  }

  /// Of a value from 1 on: its logarithm in a Rice code, and its bits below the highest.
  void put_magnitude(std::uint32_t value, unsigned low_bits) {
    const unsigned logarithm = std::bit_width(value) - 1;
    put_rice(logarithm, low_bits);
    put(value, logarithm);
  }

  void finish() { out_.append(reinterpret_cast<const char*>(&pending_), (used_ + 7) / 8); }

 private:
  std::string& out_;
  std::uint64_t pending_ = 0;
  unsigned used_ = 0;
};

/// Throws CorruptError past the end.
class BitReader {
 public:
  explicit BitReader(std::string_view bytes) : bytes_(bytes) {}

  std::uint32_t take(unsigned count) {
    const std::uint64_t value = peek() & ((std::uint64_t{1} << count) - 1);
    position_ += count;
    return static_cast<std::uint32_t>(value);
  }

  std::uint64_t take_unary() {
    const std::size_t start = position_;
    std::uint32_t bits = 0;
    while ((bits = static_cast<std::uint32_t>(peek())) == 0) position_ += 32;
    position_ += std::countr_zero(bits) + 1;
    return position_ - start - 1;
  }

  std::uint64_t take_rice(unsigned low_bits) {
    const std::uint64_t high = take_unary();
    return high << low_bits | take(low_bits);
  }

  std::uint32_t take_magnitude(unsigned low_bits) {
    const std::uint64_t logarithm = take_rice(low_bits);
    if (logarithm > 31) throw_malformed_record();
    return 1U << logarithm | take(logarithm);
  }

 private:
  std::uint64_t peek() const {
    const std::size_t at = position_ / 8;
    std::uint64_t bits = 0;
    if (at + sizeof bits <= bytes_.size()) {
      std::memcpy(&bits, bytes_.data() + at, sizeof bits);
    } else {
      if (at > bytes_.size()) throw_malformed_record();
      bytes_.copy(reinterpret_cast<char*>(&bits), sizeof bits, at);
    }
    return bits >> position_ % 8;
  }

  std::string_view bytes_;
  std::size_t position_ = 0;
};

}  // namespace tensorkeep::store
