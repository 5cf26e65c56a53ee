#pragma once

#include "formats/registry.hpp"
#include "formats/zip/reader.hpp"

// What numpy.save and numpy.savez write: one array, or a dict of them.
namespace tensorkeep {

bool starts_as_npy(std::string_view head);
File read_npy(const SourcePtr& source, const ReadOptions& options);

bool is_npz(const ZipReader& zip);
void read_npz(const ZipReader& zip, const ReadOptions& options, File& file);

}  // namespace tensorkeep
