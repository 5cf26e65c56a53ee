#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/registry.hpp"
#include "io/checksum.hpp"

// The JSON at the start of a safetensors file. docs/formats/safetensors.md specifies what we add to
// it.
namespace tensorkeep::safetensors {

constexpr std::string_view kMetadataKey = "__metadata__";
/// The entry that holds the structure when that is too large for the header.
constexpr std::string_view kStructureEntry = "__tensorkeep__.structure";

/// One row-major tensor.
struct Entry {
  std::string name{};
  DType dtype = DType::UInt8;
  Shape shape{};
  std::uint64_t begin = 0;  ///< From the end of the header.
  std::uint64_t size = 0;
  std::optional<Checksums> checksums{};
  std::string unknown_dtype{};  ///< The file's name for it, if torch has no such dtype.
};

struct Header {
  std::vector<Entry> entries{};
  Metadata metadata{};  ///< Other people's.
  /// The pickles that rebuild the value, or empty if the last entry has them. None if the file is
  /// not as we wrote it.
  std::optional<std::string> structure{};
  bool has_arrays = false;  ///< Whether the structure has NumPy arrays, which version 1 cannot.
};

/// Whether the format can hold a tensor of this dtype and rank as it is.
bool can_hold(DType dtype, std::size_t rank);

/// Whether a file that starts with `head` is meant as safetensors.
bool is_start(std::string_view head);

/// The start of a file, with its length and padding. Its size does not depend on the values of
/// the checksums, which every entry must have.
std::string write_header(const Header& header);

/// Parses such bytes. With `verify`, a header of ours is checked, and gives its entries checksums.
Header parse_header(std::string_view bytes, bool verify);

}  // namespace tensorkeep::safetensors
