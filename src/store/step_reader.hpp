#pragma once

#include "folders/dcp.hpp"
#include "store/folder.hpp"
#include "tensorkeep/file.hpp"

namespace tensorkeep::store {

using FolderPtr = std::shared_ptr<const Folder>;

/// A step, or the latest, as a file whose storages decode on demand. They follow their data if
/// pruning moves it. A distributed checkpoint is merged.
File load_step(const FolderPtr& folder, std::optional<std::int64_t> number);

/// A step that is a distributed checkpoint, for a reader that opens only the shards that it needs.
dcp::Checkpoint open_distributed(const FolderPtr& folder, std::optional<std::int64_t> number);

}  // namespace tensorkeep::store
