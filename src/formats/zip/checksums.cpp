#include "formats/zip/checksums.hpp"

#include <sstream>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace tensorkeep {

std::string checksum_list_header() {
  return fmt::format("tensorkeep-checksums 1 crc32 {}\n", kBlockBytes);
}

std::string checksum_list_line(std::string_view record, const Checksums& checksums) {
  return fmt::format("{} {:08x}\n", record, fmt::join(checksums.blocks, " "));
}

std::unordered_map<std::string, Checksums> parse_checksum_list(const std::string& text) {
  const std::string header = checksum_list_header();
  if (!text.starts_with(header)) return {};
  std::unordered_map<std::string, Checksums> list;
  std::istringstream lines(text.substr(header.size()));
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields(line);
    fields.imbue(std::locale::classic());
    std::string record;
    fields >> record >> std::hex;
    for (std::uint32_t crc = 0; fields >> crc;) list[record].blocks.push_back(crc);
  }
  return list;
}

}  // namespace tensorkeep
