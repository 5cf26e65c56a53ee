#pragma once

#include "store/extents.hpp"
#include "store/folder.hpp"
#include "store/new_value.hpp"

namespace tensorkeep::store {

/// A part whose packs are open. On a disk, it stays readable whatever is pruned.
class OpenPart {
 public:
  /// Throws CorruptError if a pack is missing, or its table is beyond repair.
  OpenPart(const Folder& folder, const Index& index, const Part& part, const OpenPacks& known = {});

  const PackId& id() const { return id_; }
  const OpenPacks& packs() const { return packs_; }
  const std::vector<StoredStorage>& storages() const { return packs_.at(id_)->table().storages; }
  Access access() const { return packs_.at(id_)->content().access(); }

  /// The records of every chunk, in the order in which a load reads them.
  std::vector<Link> links() const;

  /// Fills `out` with a chunk, and checks it against the hash that it had when it was saved.
  void decode(std::size_t key, std::size_t index, std::span<std::byte> out) const;

 private:
  PackId id_;
  OpenPacks packs_;
  mutable Extents extents_;
};

/// To save it again, here or elsewhere.
NewValue as_new_value(const std::shared_ptr<const OpenPart>& part);

}  // namespace tensorkeep::store
