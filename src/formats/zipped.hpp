#pragma once

#include "formats/registry.hpp"
#include "formats/zip/reader.hpp"

// Several formats are zips, and only their records tell them apart.
namespace tensorkeep {

/// Whether the file starts as any zip does, or as one that torch wrote.
bool starts_as_zip(std::string_view head);
bool starts_as_torch_zip(std::string_view head);

/// Whether its first record is aligned as torch and tensorkeep do it, and no zip tool does.
bool is_padded_as_torchs(std::string_view head);

/// What torch.save, torch.jit.save, torch.export.save or numpy.savez writes.
File read_zipped(const SourcePtr& source, const ReadOptions& options);

/// What the first two write. It is for a file inside another, which must not lead to a third.
File read_saved_zip(const SourcePtr& source, const ReadOptions& options);

/// Whether it is of no known format, and so just a folder of files.
bool is_plain_archive(const ZipReader& zip);

}  // namespace tensorkeep
