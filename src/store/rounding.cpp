#include "store/rounding.hpp"

#include <atomic>

#include "base/lease.hpp"
#include "io/parallel.hpp"
#include "value/views.hpp"

namespace tensorkeep::store {
namespace {

class RoundedStorage final : public DerivedStorage {
 public:
  explicit RoundedStorage(const StoragePtr& exact) : DerivedStorage(exact, exact->size() / 2) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    // In ranges that are whole chunks of the base.
    constexpr std::uint64_t kWords = kChunkSize / 4;
    Lease<std::vector<std::uint32_t>, RoundedStorage> lease;
    lease->resize(kWords);
    std::uint32_t* exact = lease->data();
    auto* halves = scratch<std::uint16_t, RoundedStorage>(kWords);
    while (!out.empty()) {
      const std::uint64_t first = offset / 2;
      const std::uint64_t skip = offset % 2;
      const std::uint64_t count =
          std::min<std::uint64_t>(kWords - first % kWords, (skip + out.size() + 1) / 2);
      base().read(4 * first, std::as_writable_bytes(std::span(exact, count)));
      for (std::size_t i = 0; i < count; ++i)
        halves[i] = static_cast<std::uint16_t>((exact[i] + 0x7FFF + (exact[i] >> 16 & 1)) >> 16);
      const std::size_t size = std::min<std::uint64_t>(out.size(), 2 * count - skip);
      std::copy_n(reinterpret_cast<const std::byte*>(halves) + skip, size, out.begin());
      offset += size;
      out = out.subspan(size);
    }
  }

  void verify_range(std::uint64_t offset, std::uint64_t count) const override {
    base().verify_range(2 * offset, 2 * count);
  }
};

/// Smaller ones would save less than it costs to look at them.
constexpr std::uint64_t kLeastBytes = 4096;

bool has_layout(const NewStorage& storage, std::uint8_t width) {
  return storage.layout.width == width && storage.layout.exponent_bits == 8 &&
         storage.size >= kLeastBytes * width / 2 && storage.size % width == 0 &&
         storage.hashes.empty() && !storage.rounding_of;
}

/// The size and a few numbers from the middle. The first rows of an embedding are often zeros.
std::pair<std::uint64_t, Hash> fingerprint_of(const Storage& halves) {
  std::array<std::byte, 256> sample{};
  halves.read(halves.size() / 4 * 2, sample);
  return {halves.size(), hash_of(sample)};
}

struct Match {
  std::size_t half;
  std::size_t exact;
};

std::vector<Match> likely_matches(const NewValue& value) {
  std::set<std::uint64_t> half_sizes;
  for (const NewStorage& storage : value) {
    if (has_layout(storage, 2)) half_sizes.insert(storage.size);
  }
  std::multimap<std::pair<std::uint64_t, Hash>, std::size_t> exacts;
  for (std::size_t key = 0; key < value.size(); ++key) {
    if (has_layout(value[key], 4) && half_sizes.contains(value[key].size / 2))
      exacts.emplace(fingerprint_of(RoundedStorage(value[key].bytes)), key);
  }
  std::vector<Match> matches;
  for (std::size_t key = 0; key < value.size() && !exacts.empty(); ++key) {
    if (!has_layout(value[key], 2)) continue;
    const auto fingerprint = fingerprint_of(*value[key].bytes);
    const auto exact = exacts.lower_bound(fingerprint);
    if (exact == exacts.end() || exact->first != fingerprint) continue;
    matches.push_back({key, exact->second});
    // Each serves once, which bounds what a load reads.
    exacts.erase(exact);
  }
  return matches;
}

}  // namespace

StoragePtr rounded(const StoragePtr& exact) { return std::make_shared<RoundedStorage>(exact); }

void find_roundings(NewValue& value) {
  const std::vector<Match> matches = likely_matches(value);
  std::vector<std::pair<std::size_t, std::size_t>> chunks;
  Access access = Access::Parallel;
  for (std::size_t i = 0; i < matches.size(); ++i) {
    for (const std::size_t key : {matches[i].half, matches[i].exact})
      access = combine(access, value[key].bytes->access());
    for (std::size_t index = 0; index < value[matches[i].half].chunk_count(); ++index)
      chunks.emplace_back(i, index);
  }
  std::vector<std::atomic<bool>> differs(matches.size());
  parallel_for(chunks.size(), worker_count(access), [&](std::size_t task, Buffer& buffer) {
    const auto [i, index] = chunks[task];
    if (differs[i]) return;
    const NewStorage& half = value[matches[i].half];
    const auto room = buffer.take(2 * kChunkSize);
    const auto actual = room.first(half.chunk_size(index));
    const auto expected = room.last(actual.size());
    half.bytes->read(index * kChunkSize, actual);
    RoundedStorage(value[matches[i].exact].bytes).read(index * kChunkSize, expected);
    if (std::memcmp(actual.data(), expected.data(), actual.size()) != 0) differs[i] = true;
  });
  for (std::size_t i = 0; i < matches.size(); ++i) {
    if (!differs[i]) value[matches[i].half].rounding_of = matches[i].exact;
  }
}

}  // namespace tensorkeep::store
