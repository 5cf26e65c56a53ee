#include "formats/pickle/literals.hpp"

#include <algorithm>
#include <charconv>
#include <clocale>
#include <cstdlib>
#include <cstring>
#ifdef __APPLE__
#include <xlocale.h>
#endif

#include <fmt/format.h>

#include "base/limits.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep {
namespace {

[[noreturn]] void malformed(std::string_view literal) {
  throw CorruptError("the pickle is damaged: it has the malformed literal " + in_quotes(literal));
}

std::uint32_t parse_hex(std::string_view text, std::size_t at, std::size_t digits) {
  const std::string_view field = text.substr(at, digits);
  std::uint32_t value = 0;
  const char* end = std::from_chars(field.data(), field.data() + field.size(), value, 16).ptr;
  if (field.size() != digits || end != field.data() + digits) malformed(text);
  return value;
}

// Lone surrogates are encoded like any other code point, as pickle itself does.
void append_utf8(std::string& out, std::uint32_t code) {
  const int trailing = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  const std::uint32_t lead = trailing == 0 ? 0 : 0xFF80U >> trailing;
  out += static_cast<char>(lead | code >> (6 * trailing));
  for (int i = trailing - 1; i >= 0; --i) out += static_cast<char>(0x80 | (code >> (6 * i) & 0x3F));
}

}  // namespace

std::string parse_decimal(std::string_view digits) {
  if (digits.size() > limits::kDecimalDigits) {
    throw FormatError(fmt::format("an integer has {} digits, which is past the limit of {}",
                                  digits.size(), limits::kDecimalDigits));
  }
  const bool negative = digits.starts_with('-');
  if (digits.size() == (negative ? 1U : 0U)) malformed(digits);
  std::string bytes(digits.size() / 2 + 2, '\0');
  const auto multiply_add = [&](unsigned factor, unsigned carry) {
    for (char& byte : bytes) {
      carry += static_cast<unsigned char>(byte) * factor;
      byte = static_cast<char>(carry);
      carry >>= 8;
    }
  };
  for (const char digit : digits.substr(negative ? 1 : 0)) {
    if (digit < '0' || digit > '9') malformed(digits);
    multiply_add(10, digit - '0');
  }
  if (negative) {
    for (char& byte : bytes) byte = static_cast<char>(~byte);
    multiply_add(1, 1);
  }
  return bytes;
}

std::optional<std::int64_t> narrow_integer(std::string_view bytes) {
  if (bytes.empty()) return 0;
  const bool negative = (bytes.back() & 0x80) != 0;
  std::int64_t value = negative ? -1 : 0;
  const std::size_t low = std::min(bytes.size(), sizeof value);
  std::memcpy(&value, bytes.data(), low);
  const bool fits =
      (value < 0) == negative &&
      bytes.find_first_not_of(negative ? '\xff' : '\0', low) == std::string_view::npos;
  return fits ? std::optional(value) : std::nullopt;
}

double parse_float(std::string_view text) {
  // libc++ has no from_chars for a double, and strtod goes by the program's locale.
  static const locale_t kPlain = ::newlocale(LC_ALL_MASK, "C", nullptr);
  const std::string terminated(text);
  char* end = nullptr;
  const double value = ::strtod_l(terminated.c_str(), &end, kPlain);
  if (text.empty() || end != terminated.c_str() + text.size()) malformed(text);
  return value;
}

std::string parse_string_literal(std::string_view literal) {
  if (literal.size() < 2 || literal.front() != literal.back() ||
      (literal.front() != '\'' && literal.front() != '"')) {
    malformed(literal);
  }
  const std::string_view body = literal.substr(1, literal.size() - 2);
  std::string bytes;
  for (std::size_t i = 0; i < body.size(); ++i) {
    if (body[i] != '\\') {
      bytes += body[i];
      continue;
    }
    if (++i == body.size()) malformed(literal);
    // These are all that repr() writes.
    switch (body[i]) {
      case 'n': bytes += '\n'; break;
      case 'r': bytes += '\r'; break;
      case 't': bytes += '\t'; break;
      case '\\':
      case '\'':
      case '"': bytes += body[i]; break;
      case 'x':
        bytes += static_cast<char>(parse_hex(body, i + 1, 2));
        i += 2;
        break;
      default: malformed(literal);
    }
  }
  return bytes;
}

std::string parse_raw_unicode(std::string_view escaped) {
  std::string text;
  for (std::size_t i = 0; i < escaped.size(); ++i) {
    const std::string_view next = escaped.substr(i, 2);
    std::uint32_t code = static_cast<unsigned char>(escaped[i]);
    if (next == "\\u" || next == "\\U") {
      const std::size_t digits = next == "\\u" ? 4 : 8;
      code = parse_hex(escaped, i + 2, digits);
      if (code > 0x10FFFF) malformed(escaped);
      i += 1 + digits;
    }
    append_utf8(text, code);
  }
  return text;
}

}  // namespace tensorkeep
