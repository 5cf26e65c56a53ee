#pragma once

#include <memory>

#include "tensorkeep/io.hpp"

namespace tensorkeep {

/// A part of one sparse temporary file, which all share so that many take one descriptor.
class ScratchRegion {
 public:
  explicit ScratchRegion(std::uint64_t size);
  ScratchRegion(const ScratchRegion&) = delete;
  ScratchRegion& operator=(const ScratchRegion&) = delete;
  ~ScratchRegion();

  /// False in a forked child, whose parent may free the region at any time.
  bool is_ours() const;

  std::size_t read(std::uint64_t offset, std::span<std::byte> out) const;

  /// Returns false if it could not, or would leave the disk nearly full.
  bool write(std::uint64_t offset, std::span<const std::byte> bytes) const;

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  std::uint64_t size_;
  std::uint64_t start_ = 0;
};

/// `bytes` in such a region, as a stand-in for a file on a server. Null if there is no room.
SourcePtr scratch_copy(std::string_view bytes);

}  // namespace tensorkeep
