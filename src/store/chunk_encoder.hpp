#pragma once

#include <atomic>

#include "store/history.hpp"
#include "store/new_value.hpp"

// How to store a chunk: as a difference from its last version, from the one that was last stored
// whole, or whole. Each difference makes the store smaller and a load slower, so a chain is bounded
// by the bytes and the time that it takes to read.
namespace tensorkeep::store {

struct ChainLimits {
  /// The records that a load may read, as multiples of the plain size. With tables, checksums and
  /// parity, a whole value stays within 1.5. A chunk may take more, of what the others leave.
  double value_share = 1.42;
  double chunk_share = 1.75;
  /// A difference must be below this share of the chunk stored whole. With 0 there are none.
  double worthwhile = 0.97;

  /// A few kept steps do not make up for keeping their bases too.
  static ChainLimits for_retention(const Retention& retention);
};

/// Any number of threads may use it.
class ChunkEncoder {
 public:
  ChunkEncoder(const NewValue& value, const History& history, const ChainLimits& limits);

  /// A record of the store with this content, if there is one that the limits allow.
  std::optional<RecordRef> reuse(std::size_t key, std::size_t index, const Hash& hash);

  /// Makes `bytes` the record for a chunk, and describes it but for its hash and offset. `room` is
  /// as long as the chunk.
  Record encode(std::size_t key, std::size_t index, ByteSpan chunk, std::span<std::byte> room,
                std::string& bytes);

 private:
  struct Job;

  std::optional<Record> after_last(const Job& job, const Chain& chain);
  std::optional<Record> after_whole(const Job& job, const Chain& chain);
  std::optional<Record> difference(const Job& job, std::span<const Link> chain) const;
  std::int64_t excess_of(std::size_t key, std::uint64_t plain_bytes,
                         std::uint64_t read_bytes) const;
  bool claim(std::size_t key, std::uint64_t plain_bytes, std::uint64_t read_bytes);

  const NewValue& value_;
  const History& history_;
  ChainLimits limits_;
  std::vector<std::int64_t> reads_;  ///< How often a load reads each storage.
  /// The bytes that a load may still read, if each chunk to come takes its plain size.
  std::atomic<std::int64_t> spare_bytes_ = 0;
};

}  // namespace tensorkeep::store
