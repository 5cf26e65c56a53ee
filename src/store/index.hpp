#pragma once

#include <array>
#include <compare>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "store/codec/words.hpp"
#include "store/wire.hpp"
#include "tensorkeep/store.hpp"

// The list of a store's steps and packs, of which every change makes a new copy.
// docs/formats/store.md specifies its bytes.
namespace tensorkeep::store {

using Hash = std::array<std::uint64_t, 2>;

Hash hash_of(ByteSpan bytes);
inline Hash hash_of(std::string_view text) { return hash_of(std::as_bytes(std::span(text))); }

std::uint64_t random_number();

struct PackId {
  std::uint64_t born = 0;   ///< The sequence number of the index that its writer began from.
  std::uint64_t nonce = 0;  ///< That time, in seconds since 1970, above 32 random bits.

  auto operator<=>(const PackId&) const = default;
};

void put_pack_id(std::string& out, const PackId& id);
PackId take_pack_id(FieldReader& input);

struct PackInfo {
  std::uint64_t records_size = 0;  ///< The start of its content. The rest is its table.
  std::uint64_t size = 0;          ///< Of all its content.
  /// A place that cannot be written in any order gets a pack as several files, of this many
  /// stripes. With 0 it is one file.
  std::uint64_t piece_stripes = 0;
};

using PackInfos = std::map<PackId, PackInfo>;

/// One value of a step: all of it, or what one rank wrote.
struct Part {
  std::string name{};        ///< Empty unless the step is a distributed checkpoint.
  PackId pack{};             ///< Its table says which records the value is made of.
  std::set<PackId> needs{};  ///< That pack, and all that hold those records and their bases.
  std::uint64_t plain_bytes = 0;
  std::uint64_t read_bytes = 0;  ///< Of those records and bases.
  Hash digest{};                 ///< Of its content, however that is stored.
};

/// Where a step of version 1 is.
struct Version1Step {
  std::map<std::uint64_t, std::uint64_t> pack_sizes{};
  std::uint64_t plain_bytes = 0;
  std::string damage{};  ///< Why its manifest could not be read, if it could not.
};

struct Step {
  std::int64_t number = 0;
  std::uint64_t id = 0;  ///< Tells two saves of a number apart. In version 1, its sequence number.
  Metrics metrics{};
  std::vector<Part> parts{};
  std::optional<Version1Step> version1{};  ///< Then it has no parts.

  std::uint64_t plain_bytes() const;
  const Part* part(std::string_view name) const;
};

struct Index {
  std::uint64_t sequence = 0;  ///< Counts commits. It is 0 before the store has an index.
  std::uint64_t fence = 0;     ///< No pack that was born before this can join `packs` any more.
  std::vector<std::uint64_t> commits{};  ///< The nonces of the last commits, this one last.
  PackInfos packs{};                     ///< Just those that the steps need.
  std::vector<Step> steps{};             ///< In the order in which they were saved.

  const Step* find(std::int64_t number) const;
  /// That very save, as it is stored now.
  const Step* find(const Step& step) const;
};

using IndexPtr = std::shared_ptr<const Index>;

std::string serialize(const Index& index);

/// In the result, every pack that a part names is in `packs`.
Index parse_index(std::string_view bytes);

}  // namespace tensorkeep::store
