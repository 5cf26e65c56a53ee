#pragma once

#include "formats/registry.hpp"

// Which checkpoint a file or a folder stands for.
namespace tensorkeep {

/// One file, an archive, or the index of shards that are in `folder`.
File read_file_in(const Directory& folder, const SourcePtr& source, const ReadOptions& options);

/// What a folder with these `names` holds: a distributed checkpoint, an unzipped one, or a model.
/// None if it is none of those. An archive inside it is not opened.
std::optional<File> read_folder(const Directory& folder, const std::vector<std::string>& names,
                                const ReadOptions& options);

/// Whether a folder with these names is what unzipping a torch file leaves.
bool is_unzipped(const std::vector<std::string>& names);

/// Whether the name ends as only a checkpoint's does.
bool names_checkpoint(std::string_view name);

/// Where a path that has passed is_inside_folder() leads.
Address address_below(DirectoryPtr folder, const std::filesystem::path& path);

}  // namespace tensorkeep
