#include "io/source_storage.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "io/memory.hpp"
#include "io/parallel.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/text.hpp"
#include "value/views.hpp"

namespace tensorkeep {

SourceStorage::SourceStorage(SourcePtr source, Locator locate, std::uint64_t size,
                             const std::optional<Checksums>& checksums, Label label)
    : source_(std::move(source)),
      locate_(std::move(locate)),
      size_(size),
      label_(std::move(label)) {
  if (!checksums) return;
  block_size_ = checksums->block_size;
  for (const std::uint32_t crc : checksums->blocks) blocks_.push_back({crc});
}

void SourceStorage::read(std::uint64_t offset, std::span<std::byte> out) const {
  if (out.empty()) return;
  source_->read(position() + offset, out);
  account_for(offset, out);
}

void SourceStorage::account_for(std::uint64_t offset, std::span<const std::byte> bytes) const {
  if (blocks_.empty()) return;
  // A strided read may come in millions of pieces. Past this many, the block is read again instead.
  const std::uint64_t most_pieces = 16 + block_size_ / (std::uint64_t{128} << 10);
  while (!bytes.empty()) {
    const std::uint64_t size =
        std::min<std::uint64_t>(bytes.size(), block_size_ - offset % block_size_);
    const Piece piece{offset, size, crc32(bytes.first(size))};
    const std::scoped_lock lock(mutex_);
    Block& block = blocks_[offset / block_size_];
    block.was_read = true;
    if (block.pieces.size() < most_pieces) block.pieces.push_back(piece);
    offset += size;
    bytes = bytes.subspan(size);
  }
}

void SourceStorage::verify_range(std::uint64_t offset, std::uint64_t count) const {
  if (blocks_.empty() || count == 0) return;
  const std::scoped_lock lock(mutex_);
  for (std::size_t i = offset / block_size_; i <= (offset + count - 1) / block_size_; ++i) {
    const std::uint64_t begin = i * block_size_;
    if (blocks_[i].was_read) {
      verify_block(blocks_[i], begin, begin + std::min(block_size_, size_ - begin));
    }
  }
}

void SourceStorage::verify_block(Block& block, std::uint64_t begin, std::uint64_t end) const {
  std::ranges::sort(block.pieces, {}, &Piece::offset);
  std::uint64_t covered = begin;
  for (const Piece& piece : block.pieces) {
    if (piece.offset == covered) covered += piece.size;
  }
  // Many views may each read a little of one huge block. Its rest is read for the first alone.
  if (!block.has_failed && (covered == end || !block.has_passed)) {
    std::uint32_t crc = 0;
    covered = begin;
    for (const Piece& piece : block.pieces) {
      if (piece.offset < covered) continue;
      crc = crc32_join(extend_crc(crc, covered, piece.offset), piece.crc, piece.size);
      covered = piece.offset + piece.size;
    }
    block.has_failed = extend_crc(crc, covered, end) != block.expected;
  }
  if (block.has_failed) {
    throw CorruptError(fmt::format("{} is damaged: its bytes {} to {} fail their checksum",
                                   printable(label_()), begin, end),
                       Remedy::Action::SkipChecksums);
  }
  block = {.expected = block.expected, .has_passed = true};
}

std::uint32_t SourceStorage::extend_crc(std::uint32_t crc, std::uint64_t begin,
                                        std::uint64_t end) const {
  if (begin == end) return crc;
  const NewMemory buffer(std::min<std::uint64_t>(end - begin, step_bytes(access())));
  while (begin < end) {
    const auto bytes =
        buffer.bytes().first(std::min<std::uint64_t>(end - begin, buffer.bytes().size()));
    source_->read(position() + begin, bytes);
    crc = crc32(bytes, crc);
    begin += bytes.size();
    InterruptScope::poll();
  }
  return crc;
}

StoragePtr range_of(SourcePtr source, std::uint64_t offset, std::uint64_t size) {
  return std::make_shared<SourceStorage>(std::move(source), [offset] { return offset; }, size);
}

}  // namespace tensorkeep
