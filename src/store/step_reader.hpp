#pragma once

#include "folders/dcp.hpp"
#include "store/folder.hpp"
#include "tensorkeep/file.hpp"

namespace tensorkeep::store {

using FolderPtr = std::shared_ptr<const Folder>;

/// In a bucket, another process's retention may take a step from under its reader.
class Removed : public PathError {
 public:
  explicit Removed(const std::string& step)
      : PathError("the step was removed or replaced while it was being read", step,
                  std::errc::no_such_file_or_directory) {}
};

/// A step, or the latest, as a file whose storages decode on demand. They follow their data if
/// pruning moves it. A distributed checkpoint is merged.
File load_step(const FolderPtr& folder, std::optional<std::int64_t> number);

/// A step that is a distributed checkpoint, for a reader that opens only the shards that it needs.
dcp::Checkpoint open_distributed(const FolderPtr& folder, std::optional<std::int64_t> number);

}  // namespace tensorkeep::store
