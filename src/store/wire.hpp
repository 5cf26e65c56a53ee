#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/little_endian.hpp"

// The fields of which indexes, tables and records are made.
namespace tensorkeep::store {

/// Seven bits to a byte, lowest first.
inline void put_number(std::string& out, std::uint64_t value) {
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  out += static_cast<char>(value);
}

inline void put_text(std::string& out, std::string_view text) {
  put_number(out, text.size());
  out += text;
}

/// Takes fields from the front of some bytes. Any fault is a CorruptError that names `what`.
class FieldReader {
 public:
  FieldReader(std::string_view bytes, const char* what) : rest_(bytes), what_(what) {}

  std::string_view bytes(std::uint64_t count) {
    require(count <= rest_.size());
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <std::integral T>
  T fixed() {
    return get<T>(bytes(sizeof(T)), 0);
  }

  std::uint64_t number(std::uint64_t most = INT64_MAX) {
    std::uint64_t value = 0;
    for (unsigned shift = 0;; shift += 7) {
      const auto byte = fixed<std::uint8_t>();
      require(shift < 63);
      value |= std::uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) break;
    }
    require(value <= most);
    return value;
  }

  /// A position in a list of `size` items.
  std::size_t position(std::size_t size) {
    require(size > 0);
    return number(size - 1);
  }

  /// The number of items to come, each of which takes at least a byte.
  std::size_t count() { return number(rest_.size()); }

  std::string_view text() { return bytes(number()); }
  std::string_view rest() { return bytes(rest_.size()); }

  void require(bool holds) const {
    if (!holds) throw CorruptError(std::string(what_) + " is malformed");
  }

 private:
  std::string_view rest_;
  const char* what_;
};

/// As one zstd frame.
std::string compress_fields(std::string_view fields);
std::string expand_fields(std::string_view frame, const char* what);

}  // namespace tensorkeep::store
