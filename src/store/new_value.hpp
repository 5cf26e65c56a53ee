#pragma once

#include "store/table.hpp"
#include "tensorkeep/value.hpp"

namespace tensorkeep::store {

struct NewStorage : StorageInfo {
  StoragePtr bytes{};
  /// Those of its chunks, if it comes from a store. A chunk that is there already is then not read.
  std::vector<Hash> hashes{};
};

/// A value as the storages of a manifest. It no longer refers to the value's graph.
using NewValue = std::vector<NewStorage>;

NewValue flatten(const Graph& graph);

}  // namespace tensorkeep::store
