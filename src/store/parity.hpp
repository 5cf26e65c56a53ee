#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "tensorkeep/io.hpp"

// How the store's files heal. A file's content is cut into stripes, and those into sectors, each
// with a checksum. Two to four sectors of Reed-Solomon parity end a stripe, and make up for as many
// of its sectors that are damaged.
namespace tensorkeep::store {

constexpr std::uint64_t kSectorBytes = 4096;
constexpr std::uint64_t kSectorContent = kSectorBytes - 8;
constexpr std::uint64_t kStripeContent = 200 * kSectorContent;
constexpr std::uint64_t kStripeBytes = 204 * kSectorBytes;

/// The bytes that so much content takes with its parity.
std::uint64_t protected_size(std::uint64_t content_size);

/// Makes `sectors` hold `content`, which starts a stripe. `seed` is the file's own, so that a
/// sector from another file fails its checksum.
void protect(std::string_view content, std::uint64_t first_stripe, std::uint32_t seed,
             std::string& sectors);

struct Stripe {
  std::string sectors;  ///< As they should be, or if it is lost as they are.
  std::size_t damaged = 0;
  bool is_lost = false;
};

/// The content of a file. Any number of threads may read it.
class ProtectedFile {
 public:
  /// What is missing from the end of `sectors` is damage.
  ProtectedFile(SourcePtr sectors, std::uint64_t content_size, std::uint32_t seed)
      : sectors_(std::move(sectors)), size_(content_size), seed_(seed) {}

  /// For a file whose size is recorded nowhere else.
  static ProtectedFile measured(SourcePtr sectors, std::uint32_t seed);

  std::uint64_t size() const { return size_; }
  Access access() const { return sectors_->access(); }
  std::uint64_t stripe_count() const { return (size_ + kStripeContent - 1) / kStripeContent; }

  /// Reads and checks all of a stripe.
  Stripe stripe(std::uint64_t number) const;

  /// Makes `content` hold a range, which must lie inside. Returns false if a sector of it is
  /// damaged.
  bool read_intact(std::uint64_t offset, std::uint64_t count, std::string& content) const;

  /// The same, but returns false only if parity cannot make up for that.
  bool read(std::uint64_t offset, std::uint64_t count, std::string& content) const;

 private:
  void read_sectors(std::uint64_t offset, std::span<char> out) const;

  SourcePtr sectors_;
  std::uint64_t size_;
  std::uint32_t seed_;
};

}  // namespace tensorkeep::store
