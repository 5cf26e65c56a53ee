#pragma once

#include <concepts>
#include <cstring>
#include <string>
#include <string_view>

#include "tensorkeep/error.hpp"

namespace tensorkeep {

template <std::integral T>
void put(std::string& out, T value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

/// The integer at `offset`. Throws CorruptError if `bytes` end before it does.
template <std::integral T>
T get(std::string_view bytes, std::size_t offset) {
  if (offset > bytes.size() || bytes.size() - offset < sizeof(T)) {
    throw CorruptError("a header is damaged: it ends in the middle of a field");
  }
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

}  // namespace tensorkeep
