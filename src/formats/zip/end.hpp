#pragma once

#include <cstdint>

#include "io/source.hpp"

namespace tensorkeep::zip {

/// What the records at the end of a zip say about its directory.
struct End {
  std::uint64_t entries = 0;
  std::uint64_t directory_size = 0;
  std::uint64_t directory_offset = 0;
  std::uint64_t zip_size = 0;  ///< Up to the end of these records.
};

/// The end of the zip that `source` starts with. Other zips may follow it, as they do when several
/// values are saved to one open file. Throws CorruptError if there is none.
End find_end(const Source& source);

/// Whether the source's last bytes are those of a zip.
bool ends_as_zip(const Source& source);

[[noreturn]] void refuse_directory(std::string_view why);

}  // namespace tensorkeep::zip
