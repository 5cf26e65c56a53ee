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

}  // namespace tensorkeep
