#pragma once

#include <compare>
#include <optional>
#include <set>
#include <vector>

#include "store/codec/words.hpp"
#include "tensorkeep/store.hpp"

// What one step of version 1 is made of. docs/formats/store.md specifies its bytes.
namespace tensorkeep::store::version1 {

/// A record in a pack.
struct Location {
  std::uint64_t pack = 0;
  std::uint64_t offset = 0;
  std::uint32_t size = 0;
  std::uint32_t crc = 0;

  auto operator<=>(const Location&) const = default;
};

struct Chunk {
  Location record{};
  /// The record that this one is a difference from. That is never a difference itself.
  std::optional<Location> base{};
};

struct ManifestStorage {
  std::uint64_t size = 0;
  std::vector<Chunk> chunks{};
};

struct Manifest {
  Metrics metrics{};
  /// The storages of a torch pickle, by key, and last the pickle itself.
  std::vector<ManifestStorage> storages{};

  std::set<Location> locations() const;
};

/// Throws CorruptError if the bytes fail their checksum.
Manifest parse_manifest(std::string_view bytes);

}  // namespace tensorkeep::store::version1
