#pragma once

#include "model/folder_value.hpp"
#include "tensorkeep/convert.hpp"

// Between a trainer's folder and the one value that a store keeps for it.
namespace tensorkeep {

/// Every file in the folder and below it, but for hidden ones. A model's shards become one value.
Graph read_whole_folder(const DirectoryPtr& folder);

/// Writes the files of such a value, and returns their locations. The weights come last. A
/// Trainer's folder then gets its list of files.
std::vector<std::string> write_whole_folder(Node& value, const FolderLayout& layout,
                                            const DirectoryPtr& folder, const Output& output);

}  // namespace tensorkeep
