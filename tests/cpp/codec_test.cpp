// The store's codecs and parity.
#include <bit>
#include <numeric>
#include <random>

#include <hwy/targets.h>

#include "store/codec/record.hpp"
#include "store/parity.hpp"
#include "support.hpp"

namespace tensorkeep::testing {
namespace {

using namespace store;
using Chunk = std::vector<std::byte>;

/// Weights, and those after a `share` of them has moved. A few are any bits at all.
std::pair<Chunk, Chunk> versions(std::size_t count, ElementLayout layout, double share) {
  std::mt19937 random(count);
  std::normal_distribution<float> normal;
  std::pair<Chunk, Chunk> chunks;
  const auto add = [&](Chunk& chunk, float value) {
    const std::uint32_t bits = random() % 500 == 0 ? random() : std::bit_cast<std::uint32_t>(value);
    const auto bytes = std::as_bytes(std::span(&bits, 1)).last(layout.width);
    chunk.insert(chunk.end(), bytes.begin(), bytes.end());
  };
  for (std::size_t i = 0; i < count; ++i) {
    const float weight = normal(random);
    add(chunks.first, weight);
    add(chunks.second,
        std::bernoulli_distribution(share)(random) ? weight + normal(random) / 50 : weight);
  }
  return chunks;
}

TEST(Codec, EveryInstructionSetWritesTheSameBytesAndReadsThemBack) {
  const std::vector targets = hwy::SupportedAndGeneratedTargets();
  for (const DType dtype : {DType::BFloat16, DType::Float16, DType::Float32}) {
    const ElementLayout layout = element_layout_of(dtype);
    for (const std::size_t count :
         {std::uint64_t{77}, std::uint64_t{9001}, kChunkSize / layout.width}) {
      for (const double share : {0.0, 0.02, 1.0}) {
        const auto [base, chunk] = versions(count, layout, share);
        std::set<std::string> records;
        for (const auto target : targets) {
          hwy::SetSupportedTargetsForTest(target);
          std::string record;
          encode_difference(chunk, base, layout, record);
          Chunk decoded = base;
          apply_difference(record, decoded);
          EXPECT_TRUE(decoded == chunk) << hwy::TargetName(target) << " " << count << " " << share;
          records.insert(record);
        }
        EXPECT_EQ(records.size(), 1U);
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Codec, TheLargestChangesSurvive) {
  for (const std::uint32_t change :
       {0x80000000U, 0x7FFFFFFFU, 0x80008000U, 0x7FFF7FFFU, 0x01FFFFFFU}) {
    for (const std::size_t stride : {1, 1000}) {
      std::vector<std::uint32_t> words(20'000);
      for (std::size_t i = 0; i < words.size(); i += stride) words[i] = change;
      for (const DType dtype : {DType::BFloat16, DType::Float32}) {
        const auto chunk = std::as_bytes(std::span(words));
        Chunk decoded(chunk.size());
        std::string record;
        encode_difference(chunk, decoded, element_layout_of(dtype), record);
        apply_difference(record, decoded);
        EXPECT_TRUE(std::ranges::equal(decoded, chunk)) << change;
      }
    }
  }
}

TEST(Parity, MendsAsManySectorsAsAStripeHasOfIt) {
  std::mt19937 random(1);
  for (const auto& [size, parity] : std::map<std::size_t, std::size_t>{
           {1, 2}, {kSectorContent, 2}, {120 * kSectorContent + 5, 3}, {kStripeContent, 4}}) {
    const std::string content = contents(std::make_shared<PatternStorage>(size));
    std::string whole;
    protect(content, 0, 7, whole);
    std::vector<std::size_t> sectors(whole.size() / kSectorBytes);
    std::iota(sectors.begin(), sectors.end(), 0);
    for (int trial = 0; trial < 20; ++trial) {
      std::ranges::shuffle(sectors, random);
      const std::size_t damaged = 1 + trial % (parity + 1);
      std::string bytes = whole;
      for (const std::size_t sector : std::span(sectors).first(damaged))
        bytes[sector * kSectorBytes + random() % kSectorBytes] ^= 4;
      const ProtectedFile file(storage_source(own(bytes)), size, 7);
      const Stripe stripe = file.stripe(0);
      EXPECT_EQ(stripe.damaged, damaged);
      EXPECT_EQ(stripe.is_lost, damaged > parity);
      std::string read;
      EXPECT_EQ(file.read(0, size, read), !stripe.is_lost);
      EXPECT_TRUE(stripe.is_lost || (read == content && stripe.sectors == whole));
    }
  }
}

/// A disk that cannot read one sector.
class BadDisk final : public Source {
 public:
  BadDisk(std::string bytes, std::uint64_t bad) : bytes_(std::move(bytes)), bad_(bad) {}
  std::uint64_t size() const override { return bytes_.size(); }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    if (offset <= bad_ && bad_ < offset + out.size())
      throw PathError("bad", "", std::errc::io_error);
    return bytes_.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
  }

  std::string bytes_;
  std::uint64_t bad_;
};

TEST(Parity, MendsAnUnreadableSectorAndALostEnd) {
  const std::string content = contents(std::make_shared<PatternStorage>(2 * kMiB));
  std::string bytes;
  protect(content, 0, 7, bytes);
  bytes.resize(bytes.size() - 5000);
  const auto file = ProtectedFile::measured(std::make_shared<BadDisk>(bytes, kMiB), 7);
  std::string read;
  ASSERT_EQ(file.size(), content.size());
  EXPECT_FALSE(file.read_intact(0, file.size(), read));
  EXPECT_TRUE(file.read(0, file.size(), read) && read == content);
  EXPECT_FALSE(ProtectedFile(storage_source(own(bytes)), content.size(), 8).read(0, 1, read));
}

}  // namespace
}  // namespace tensorkeep::testing
