#pragma once

#include "formats/registry.hpp"

// Checkpoints that may be made of several files.
namespace tensorkeep {

/// A file of `folder`, which may be an index of the shards there.
File read_file_in(const Directory& folder, const SourcePtr& source, bool verify);

/// A model's folder, or a distributed checkpoint. `names` is its list().
File read_folder(const Directory& folder, const std::vector<std::string>& names, bool verify);

}  // namespace tensorkeep
