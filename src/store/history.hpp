#pragma once

#include <unordered_map>

#include "store/folder.hpp"
#include "store/pack.hpp"

namespace tensorkeep::store {

struct FirstHalf {
  std::size_t operator()(const Hash& hash) const { return hash[0]; }
};

/// What a new part may build on. Any number of threads may use it.
class History {
 public:
  /// `parts` are earlier ones, first the one to take differences from. It offers nothing from the
  /// packs to `avoid`, or from any that is missing. Those that `known` has are not read again.
  History(const Folder& folder, const Index& index, const std::vector<const Part*>& parts,
          const OpenPacks& known, const std::set<PackId>& avoid);

  const OpenPacks& packs() const { return packs_; }

  /// A chunk with this content, or empty.
  Chain find(const Hash& hash) const;

  /// The chunk at the same place in the first part, or empty.
  Chain earlier(const StorageInfo& storage, std::size_t index) const;

  /// Whether every record is there without repair, so that no step is born damaged. A server is
  /// taken at its word, or each save would download all that it shares.
  static bool is_intact(const Chain& chain);

  /// Decodes a chain into `out`. Returns false unless it is intact.
  static bool decode(std::span<const Link> chain, std::span<std::byte> out);

 private:
  OpenPacks packs_;
  OpenPacks usable_;
  std::unordered_map<Hash, RecordRef, FirstHalf> by_content_;
  std::unordered_map<std::uint64_t, const StoredStorage*> by_name_;
};

/// The parts of this name in the latest steps, for a History. A writer that has some of them in
/// `known` keeps to those, and so downloads nothing.
std::vector<const Part*> recent_parts(const Index& index, const std::string& name,
                                      const OpenPacks& known);

}  // namespace tensorkeep::store
