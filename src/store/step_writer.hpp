#pragma once

#include <vector>

#include "store/codec/planes.hpp"
#include "store/folder.hpp"

namespace tensorkeep::store {

struct NewStorage {
  std::uint64_t name;
  ElementLayout layout;
  StoragePtr bytes;
};

/// A value as the storages of a manifest. It no longer refers to the value's graph.
std::vector<NewStorage> flatten(const Graph& graph);

/// Throws unless the step is new or may be overwritten.
void check_writable(const Folder& folder, std::int64_t step, const SaveOptions& options);

/// Writes a pack of the chunks that recent steps lack, and then the manifest.
void write_step(const Folder& folder, std::int64_t step, const std::vector<NewStorage>& storages,
                const SaveOptions& options, bool use_differences);

}  // namespace tensorkeep::store
