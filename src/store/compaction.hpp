#pragma once

#include "store/writer.hpp"

// A pack stays whole while any step needs a record of it. Compaction stores such steps anew, so
// that it can go.
namespace tensorkeep::store {

/// Afterwards the records take no more than the steps as plain files. If `is_thorough`, nor is a
/// quarter of any pack unused. It gives way to whoever changes those steps meanwhile.
IndexPtr compact(const Folder& folder, Writer& writer, IndexPtr index, const ChainLimits& limits,
                 bool is_thorough);

/// About what the steps of `index` would take after a thorough one.
std::uint64_t bytes_after_compaction(const Folder& folder, const Index& index);

}  // namespace tensorkeep::store
