#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "io/checksum.hpp"

// The record in which our zips list a checksum for each block of their large records, so that part
// of one can be verified. docs/formats/torch-zip.md specifies it.
namespace tensorkeep {

constexpr std::string_view kChecksumRecord = ".tensorkeep/checksums";

std::string checksum_list_header();

/// A line of the list. Its length does not depend on the values of the checksums.
std::string checksum_list_line(std::string_view record, const Checksums& checksums);

/// The checksums by record name. A list of another version or a malformed one gives none, which is
/// safe: the zip's own CRCs cover the same bytes.
std::unordered_map<std::string, Checksums> parse_checksum_list(const std::string& text);

}  // namespace tensorkeep
