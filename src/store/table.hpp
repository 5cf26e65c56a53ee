#pragma once

#include "store/index.hpp"

// The end of a pack: a list of its records, and the manifest of the value that it was written for.
namespace tensorkeep::store {

struct RecordRef {
  PackId pack{};
  std::uint32_t number = 0;

  auto operator<=>(const RecordRef&) const = default;
};

/// What a chunk's versions have cost since it was last stored whole. Only writers use it.
struct Trend {
  std::uint32_t versions = 1;
  std::uint32_t mean_size = 0;
  /// Of the latest difference between two versions in a row, or 0.
  std::uint32_t step_size = 0;
  std::uint32_t step_effort = 0;
};

struct Record {
  Hash hash{};               ///< Of the chunk that it decodes to.
  std::uint64_t offset = 0;  ///< In the pack's content.
  std::uint32_t size = 0;
  std::optional<RecordRef> base{};  ///< What it is a difference from.
  std::uint32_t effort = 0;         ///< Of a difference.
  Trend trend{};
};

/// What both a stored storage and a new one have.
struct StorageInfo {
  std::uint64_t name = 0;  ///< A hash of its path, by which the next step finds it.
  std::uint64_t size = 0;
  ElementLayout layout{};
  /// The key of the float32 storage that this one is, rounded to bfloat16. Then it has no chunks.
  std::optional<std::size_t> rounding_of{};

  std::size_t chunk_count() const { return rounding_of ? 0 : (size + kChunkSize - 1) / kChunkSize; }
  std::uint64_t chunk_size(std::size_t index) const {
    return std::min(kChunkSize, size - index * kChunkSize);
  }
};

struct StoredStorage : StorageInfo {
  std::vector<RecordRef> chunks{};
};

struct Table {
  std::vector<Record> records{};
  /// The storages of a torch pickle, by key, and last the pickle itself.
  std::vector<StoredStorage> storages{};
};

std::string serialize(const Table& table);

/// In the result, the records fill `records_size` bytes, and there is a storage. What a RecordRef
/// names has not been checked.
Table parse_table(std::string_view bytes, std::uint64_t records_size);

}  // namespace tensorkeep::store
