#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "io/checksum.hpp"
#include "io/source.hpp"

namespace tensorkeep {

/// A range of a Source, with the checksums that its file gives for it.
class SourceStorage final : public Storage {
 public:
  /// Gives the offset of the range. It may have to read a header, so it is not called until the
  /// offset is needed. It may be called from several threads.
  using Locator = std::function<std::uint64_t()>;

  /// Names the range if it fails a checksum.
  using Label = std::function<std::string()>;

  /// Without checksums, verify() does nothing.
  SourceStorage(
      SourcePtr source, Locator locate, std::uint64_t size,
      const std::optional<Checksums>& checksums = std::nullopt,
      Label label = [] { return "its data"; });

  std::uint64_t size() const override { return size_; }
  Access access() const override { return source_->access(); }
  void read(std::uint64_t offset, std::span<std::byte> out) const override;
  void verify_range(std::uint64_t offset, std::uint64_t count) const override;

  const Source& source() const { return *source_; }
  std::uint64_t position() const { return locate_(); }

  /// Counts `bytes` as read, for a caller that fetched them from source() itself.
  void account_for(std::uint64_t offset, std::span<const std::byte> bytes) const;

 private:
  struct Piece {
    std::uint64_t offset;
    std::uint64_t size;
    std::uint32_t crc;
  };
  struct Block {
    std::uint32_t expected;
    bool was_read = false;    ///< Since it last passed.
    bool has_passed = false;  ///< At any time.
    bool has_failed = false;
    std::vector<Piece> pieces{};
  };

  void verify_block(Block& block, std::uint64_t begin, std::uint64_t end) const;
  std::uint32_t extend_crc(std::uint32_t crc, std::uint64_t begin, std::uint64_t end) const;

  SourcePtr source_;
  Locator locate_;
  std::uint64_t size_;
  Label label_;
  std::uint64_t block_size_ = 0;
  mutable std::mutex mutex_;
  mutable std::vector<Block> blocks_;
};

/// A range of a source that has no checksums. Reading past the source's end throws CorruptError.
StoragePtr range_of(SourcePtr source, std::uint64_t offset, std::uint64_t size);

}  // namespace tensorkeep
