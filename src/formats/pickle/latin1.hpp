#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "tensorkeep/storage.hpp"

// Before protocol 3, bytes travel as text with one code point for each. NumPy's arrays do.
namespace tensorkeep {

std::string latin1_to_utf8(std::string_view bytes);

/// None if the text has a code point above 255, or is malformed.
std::optional<std::string> utf8_to_latin1(std::string_view text);

/// The same into `out`, which must have room for as many bytes as `text` has. Gives their number.
std::optional<std::size_t> utf8_to_latin1(std::string_view text, char* out);

/// latin1_to_utf8(), done as it is read. `bytes` must have data(), which must not change.
StoragePtr latin1_as_utf8(StoragePtr bytes);

}  // namespace tensorkeep
