#pragma once

#include <vector>

#include "tensorkeep/value.hpp"

// The copies that background saves write from. The process keeps the memory of the last one for the
// next, since faulting it in costs more than the copy. A forked child cannot use its parent's.
namespace tensorkeep {

/// Addressable copies, aligned for any dtype. Their memory is reused once all of them are gone.
std::vector<StoragePtr> snapshot(const std::vector<StoragePtr>& storages);

/// A copy that borrows nothing from the value, and saves to the same bytes.
Graph snapshot(const Graph& graph);

/// Gives back the memory that is waiting for the next snapshot.
void release_snapshot_memory();

}  // namespace tensorkeep
