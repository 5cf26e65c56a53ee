#pragma once

#include <functional>
#include <map>
#include <optional>

#include "formats/registry.hpp"

// Checkpoints inside a zip or a tar, as stable-baselines3, NeMo and TorchServe keep them.
namespace tensorkeep {

struct ArchiveMember {
  std::uint64_t size = 0;
  std::function<SourcePtr()> open;
  /// Its bytes with the archive's checksums, which may have to be read in order.
  std::function<StoragePtr()> content;
};

/// Its files, by their paths.
using ArchiveMembers = std::map<std::string, ArchiveMember>;

bool starts_as_tar(std::string_view head);
ArchiveMembers list_tar(const SourcePtr& source);

/// A folder that can only be read. Paths that lead outside it are left out.
DirectoryPtr archive_directory(const ArchiveMembers& members);

/// The checkpoint in the archive, or a dict of them by their paths without suffixes. None if the
/// source is not an archive.
std::optional<File> read_archive(const SourcePtr& source, const ReadOptions& options);

}  // namespace tensorkeep
