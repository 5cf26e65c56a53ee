#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "store/parity.hpp"
#include "store/table.hpp"

// A pack holds the records that one save added, and then its table. It never changes.
namespace tensorkeep::store {

/// The files of a pack, which are its pieces in order.
std::string piece_name(const PackId& id, std::size_t piece);
std::size_t piece_count(const PackInfo& info);
std::uint64_t piece_bytes(const PackInfo& info);  ///< Of each but the last, which may be shorter.

/// None unless it is the name of a piece.
std::optional<PackId> pack_named(const std::string& name);

/// Gives a piece by its number.
using PieceOpener = std::function<SourcePtr(std::size_t)>;

/// Throws CorruptError for a piece that is missing.
PieceOpener pieces_in(DirectoryPtr packs, const PackId& id);

/// The content of a pack. It opens the last piece at once, and the others when they are read.
ProtectedFile open_content(const PackId& id, const PackInfo& info, PieceOpener open);

/// An open pack, which any number of threads may read.
class Pack {
 public:
  /// Reads the table, unless it is given.
  Pack(const PackId& id, const PackInfo& info, PieceOpener open,
       std::optional<Table> table = std::nullopt);

  const Table& table() const { return table_; }
  const ProtectedFile& content() const { return content_; }
  bool is_local() const { return content_.access() == Access::Parallel; }

  /// A range of the content. Throws CorruptError if parity cannot make up for its damage.
  void read(std::uint64_t offset, std::uint64_t count, std::string& out) const;

 private:
  PackId id_;
  std::uint64_t piece_bytes_;
  ProtectedFile content_;
  Table table_;
};

using PackPtr = std::shared_ptr<const Pack>;

/// A record, and where it is.
struct Link {
  RecordRef ref;
  const Pack* pack;
  const Record* record;
};

/// The records that make a chunk: a whole one, and then each difference.
using Chain = std::vector<Link>;

/// Readers refuse more. Writers stay far below.
constexpr std::size_t kLongestChain = 64;

class OpenPacks : public std::map<PackId, PackPtr> {
 public:
  std::optional<Link> link_to(const RecordRef& ref) const;

  /// Empty if a record of it is not in these packs.
  Chain chain_of(const RecordRef& ref) const;

  /// The same, but then it throws CorruptError.
  Chain required_chain_of(const RecordRef& ref) const;
};

/// Opens `ids` at once. It takes those that `known` has from there.
OpenPacks open_packs(const DirectoryPtr& folder, const PackInfos& infos,
                     const std::set<PackId>& ids, const OpenPacks& known = {});

/// Makes `chunk` what `link` decodes to. For a difference, it must hold the base.
void decode(const Link& link, std::string_view record, std::span<std::byte> chunk);

}  // namespace tensorkeep::store
