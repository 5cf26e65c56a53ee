#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "io/checksum.hpp"
#include "tensorkeep/io.hpp"
#include "tensorkeep/storage.hpp"

namespace tensorkeep {

/// A file laid out in full before any of it is written, so that workers can fill, checksum and
/// write its chunks independently, in bounded memory.
class FilePlan {
 public:
  std::uint64_t size() const { return size_; }

  void append(std::string_view bytes);

  /// Appends a storage, to be checksummed as it is copied. Returns its index for checksums().
  std::size_t append_payload(StoragePtr storage);

  /// Appends `size` bytes, which `make` adds to an empty string once the checksums of all earlier
  /// payloads are known.
  void append_deferred(std::uint64_t size, std::function<void(std::string&)> make);

  /// All zero until the payload has been copied.
  const Checksums& checksums(std::size_t payload) const { return payloads_[payload].checksums; }

  /// Writes the file, once, and does not commit it. Each payload is verified against its own
  /// checksums before any deferred bytes that follow it are made.
  void write(Sink& sink);

 private:
  enum class Kind : std::uint8_t { Literal, Payload, Deferred };
  struct Segment {
    Kind kind;
    std::uint64_t begin;
    std::uint64_t size;
    std::size_t index;  ///< Into literals_, payloads_ or deferred_.
  };
  struct Payload {
    StoragePtr storage;
    Checksums checksums;
  };
  /// The part of a payload's block, or of deferred bytes, that lies in one chunk.
  struct Piece {
    const Segment* segment;
    std::uint64_t offset;
    std::span<std::byte> bytes;
    std::uint32_t crc;
  };

  void add_segment(Kind kind, std::uint64_t size, std::size_t index);
  std::vector<Piece> fill(std::uint64_t begin, std::span<std::byte> chunk) const;
  void seal(const std::vector<Piece>& pieces);

  std::uint64_t size_ = 0;
  std::vector<Segment> segments_;
  std::string literals_;
  std::vector<Payload> payloads_;
  std::vector<std::function<void(std::string&)>> deferred_;
  std::string made_;  ///< By the one of those that is being sealed.
};

}  // namespace tensorkeep
