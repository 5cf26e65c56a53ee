#include "tensorkeep/text.hpp"

#include <array>
#include <cctype>
#include <map>
#include <sstream>
#include <stdexcept>

#include <fmt/format.h>

namespace tensorkeep {

std::string printable(std::string_view text) {
  const std::string quoted = fmt::format("{:?}", text);
  return quoted.substr(1, quoted.size() - 2);
}

std::string in_quotes(std::string_view text) {
  constexpr std::size_t kLongest = 200;
  return fmt::format("'{}{}'", printable(text.substr(0, kLongest)),
                     text.size() > kLongest ? "..." : "");
}

std::string human_bytes(std::uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"kB", "MB", "GB", "TB", "PB", "EB"};
  double amount = static_cast<double>(bytes) / 1000;
  std::size_t unit = 0;
  for (; amount >= 999.95; ++unit) amount /= 1000;
  return fmt::format("{:.1f} {}", amount, kUnits[unit]);
}

std::uint64_t parse_size(std::string_view text) {
  static const std::map<std::string, double> kUnits{
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  const std::size_t end = std::min(text.find_first_not_of("0123456789."), text.size());
  std::istringstream digits{std::string(text.substr(0, end))};
  digits.imbue(std::locale::classic());
  double number = 0;
  digits >> number;
  std::string unit;
  for (const unsigned char letter : text.substr(end)) {
    if (letter != ' ') unit += static_cast<char>(std::tolower(letter));
  }
  const double bytes = kUnits.contains(unit) && digits.eof() ? number * kUnits.at(unit) : 0;
  if (bytes < 1 || bytes >= 1e18)
    throw std::invalid_argument(in_quotes(text) + " must be a size, such as 5GB");
  return static_cast<std::uint64_t>(bytes);
}

std::string count_of(std::uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

bool is_url(std::string_view name) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  const std::size_t end = name.find_first_not_of(std::string(kLetters) + "0123456789_+.-:");
  return name.find_first_of(kLetters) == 0 && end != std::string_view::npos &&
         name.substr(end - 1).starts_with("://");
}

std::string without_secrets(std::string_view name) {
  std::string result(name);
  if (!is_url(name)) return result;
  // A password may itself have an "@" or a "?".
  for (std::size_t at = result.find("://"); at != std::string::npos; at = result.find("://", at)) {
    at += 3;
    const std::size_t user_end =
        std::string_view(result).substr(at, result.find('/', at) - at).rfind('@');
    if (user_end != std::string_view::npos) result.erase(at, user_end + 1);
  }
  return result.substr(0, result.find('?'));
}

}  // namespace tensorkeep
