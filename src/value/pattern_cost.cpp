#include "value/pattern_cost.hpp"

#include <algorithm>
#include <bit>
#include <charconv>

namespace tensorkeep {
namespace {

constexpr std::uint64_t kCharacterCost = 256;
/// A set of characters, which alternatives may become too, is made into a table of the whole plane.
constexpr std::uint64_t kSetCost = 16 << 10;
/// Each character of a range is put into that table, with its other cases.
constexpr std::uint64_t kRangeMemberCost = 32;
constexpr std::uint32_t kLastInPlane = 0xFFFF;

/// The code points that one character or escape may stand for.
struct Character {
  std::uint32_t lowest;
  std::uint32_t highest;
};

Character take_utf8(std::string_view& rest) {
  const auto lead = static_cast<std::uint8_t>(rest.front());
  const auto length =
      std::clamp<std::size_t>(std::countl_one(lead), 1, std::min<std::size_t>(rest.size(), 4));
  std::uint32_t code = length == 1 ? lead : lead & (0x7F >> length);
  for (const char byte : rest.substr(1, length - 1)) code = code << 6 | (byte & 0x3F);
  rest.remove_prefix(length);
  return {code, code};
}

Character take_character(std::string_view& rest) {
  if (rest.size() < 2 || rest.front() != '\\') return take_utf8(rest);
  const char kind = rest[1];
  if (kind == 'N') {
    rest.remove_prefix(std::min(rest.find('}'), rest.size() - 1) + 1);
    return {0, kLastInPlane};
  }
  if (kind != 'u' && kind != 'U') {
    rest.remove_prefix(1);
    return {0, take_utf8(rest).highest};
  }
  const std::string_view digits = rest.substr(2, kind == 'u' ? 4 : 8);
  std::uint32_t code = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), code, 16);
  rest.remove_prefix(2 + digits.size());
  return {code, code};
}

}  // namespace

std::uint64_t pattern_cost(const Node& pattern) {
  std::string_view rest;
  if (const auto* text = pattern.as<Text>()) rest = text->utf8;
  if (const auto* bytes = pattern.as<Bytes>()) rest = bytes->data;

  std::uint64_t cost = kCharacterCost * rest.size();
  std::uint64_t in_alternative = 0;
  Character previous{0, 0};
  while (!rest.empty()) {
    const char symbol = rest.front();
    const Character current = take_character(rest);
    if (symbol == '[' || symbol == '(') cost += kSetCost;
    // What alternatives have in common is taken off their fronts one character at a time.
    in_alternative = symbol == '|' ? 0 : in_alternative + 1;
    cost += in_alternative / 32;
    if (std::string_view ahead = rest; symbol == '-' && !ahead.empty()) {
      const std::uint32_t last = std::min(take_character(ahead).highest, kLastInPlane);
      cost += kRangeMemberCost * (last - std::min(last, previous.lowest));
    }
    previous = current;
  }
  return cost;
}

}  // namespace tensorkeep
