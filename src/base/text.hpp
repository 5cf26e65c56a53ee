#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tensorkeep {

/// `text` with control characters, invisible characters and invalid UTF-8 as escapes, so that it
/// is safe in a message or on a terminal.
std::string printable(std::string_view text);

/// printable(), cut to a length that suits a message, in single quotes.
std::string in_quotes(std::string_view text);

std::string to_hex(std::string_view bytes);
/// None unless `digits` are pairs of hex digits.
std::optional<std::string> from_hex(std::string_view digits);

/// A size for people, in decimal units: "512 B", "4.1 kB".
std::string human_bytes(std::uint64_t bytes);

/// A progress bar that replaces the terminal's current line. `total` is not zero.
std::string progress_line(std::uint64_t done, std::uint64_t total);

/// "1 tensor", "2 tensors".
std::string count_of(std::uint64_t count, std::string_view noun);

}  // namespace tensorkeep
