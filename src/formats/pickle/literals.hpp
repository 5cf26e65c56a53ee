#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// The ways in which pickle spells numbers and strings. Malformed input throws CorruptError.
namespace tensorkeep {

/// A decimal integer, as little-endian two's complement.
std::string parse_decimal(std::string_view digits);

/// Little-endian two's complement as an int64_t, if it fits.
std::optional<std::int64_t> narrow_integer(std::string_view bytes);

double parse_float(std::string_view text);

/// The bytes of a Python 2 string literal, given with its quotes.
std::string parse_string_literal(std::string_view literal);

/// Python's raw-unicode-escape, as UTF-8.
std::string parse_raw_unicode(std::string_view escaped);

/// Before protocol 3, bytes travel as text with one code point for each.
std::string latin1_to_utf8(std::string_view bytes);
std::optional<std::string> utf8_to_latin1(std::string_view text);

}  // namespace tensorkeep
