#pragma once

#include "store/chunk_encoder.hpp"

namespace tensorkeep::store {

/// A part whose pack is in its place, but in no index yet.
struct WrittenPart {
  Part part;
  PackInfo info;
  /// The packs on a server that it needs, open, for the next History. None are on a disk.
  OpenPacks remote_packs{};
};

/// Writes a pack of the chunks that `history` lacks. `born` is the number of that one's index.
WrittenPart write_part(const Folder& folder, std::uint64_t born, std::string name, NewValue value,
                       const History& history, const ChainLimits& limits);

/// The digest that its part would have. It reads all of the value.
Hash digest_of(NewValue value);

}  // namespace tensorkeep::store
