#pragma once

#include "formats/zip/reader.hpp"

namespace tensorkeep {

/// Checks the bytes of a zip that no CRC covers: headers, padding, descriptors and the directory.
/// Nearly all of them repeat another, or have one right value. Throws CorruptError if any is wrong,
/// and FormatError if a record cannot be read. A header that keeps its record's data from being
/// read is left for that read to report.
void check_zip_framing(const ZipReader& zip, const Source& source);

}  // namespace tensorkeep
