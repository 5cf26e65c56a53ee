#include "store/chunk_encoder.hpp"

#include "store/codec/planes.hpp"
#include "store/codec/record.hpp"

namespace tensorkeep::store {
namespace {

constexpr std::uint32_t kMostEffort = 3 * kFullEffort;
/// A smaller chunk saves less as a difference than it takes to name its base.
constexpr std::size_t kLeastBytes = 128;

struct Cost {
  std::uint64_t bytes = 0;
  std::uint32_t effort = 0;
};

Cost cost_of(std::span<const Link> chain) {
  Cost cost;
  for (const Link& link : chain) {
    cost.bytes += link.record->size;
    cost.effort += link.record->effort;
  }
  return cost;
}

Trend with_version(Trend trend, std::uint32_t size) {
  trend.mean_size = (std::uint64_t{trend.mean_size} * trend.versions + size) / (trend.versions + 1);
  trend.versions = std::min<std::uint32_t>(trend.versions + 1, INT32_MAX);
  return trend;
}

}  // namespace

ChainLimits ChainLimits::for_retention(const Retention& retention) {
  ChainLimits limits;
  if (!retention.keep_last && !retention.keep_best) return limits;
  const auto kept = static_cast<double>(retention.keep_last.value_or(1));
  // So that a chain and the start of the next one fit in the kept steps' plain size.
  limits.value_share = std::min(limits.value_share, 0.75 + 0.25 * kept);
  limits.chunk_share = std::min(limits.chunk_share, 0.75 + 0.25 * kept);
  limits.worthwhile = std::min(limits.worthwhile, 1 - 1.3 / (kept + 1));
  if (kept == 1 && !retention.keep_best) limits.worthwhile = 0;
  return limits;
}

struct ChunkEncoder::Job {
  std::size_t key;
  ElementLayout layout;
  ByteSpan chunk;
  std::span<std::byte> base;
  std::string& bytes;
  double whole_size;  ///< An estimate.
  std::uint64_t most_read;
};

ChunkEncoder::ChunkEncoder(const NewValue& value, const History& history, const ChainLimits& limits)
    : value_(value), history_(history), limits_(limits), reads_(value.size(), 1) {
  double spare = 0;
  for (const NewStorage& storage : value) {
    spare +=
        (limits.value_share - (storage.rounding_of ? 2 : 1)) * static_cast<double>(storage.size);
    if (storage.rounding_of) ++reads_[*storage.rounding_of];
  }
  spare_bytes_ = static_cast<std::int64_t>(spare);
}

std::int64_t ChunkEncoder::excess_of(std::size_t key, std::uint64_t plain_bytes,
                                     std::uint64_t read_bytes) const {
  return reads_[key] * static_cast<std::int64_t>(read_bytes - plain_bytes);
}

bool ChunkEncoder::claim(std::size_t key, std::uint64_t plain_bytes, std::uint64_t read_bytes) {
  const std::int64_t extra = excess_of(key, plain_bytes, read_bytes);
  if (spare_bytes_.fetch_sub(extra) >= extra || extra <= 0) return true;
  spare_bytes_ += extra;
  return false;
}

std::optional<RecordRef> ChunkEncoder::reuse(std::size_t key, std::size_t index, const Hash& hash) {
  const Chain chain = history_.find(hash);
  if (chain.empty() || !History::is_intact(chain) ||
      !claim(key, value_[key].chunk_size(index), cost_of(chain).bytes))
    return std::nullopt;
  return chain.back().ref;
}

Record ChunkEncoder::encode(std::size_t key, std::size_t index, ByteSpan chunk,
                            std::span<std::byte> room, std::string& bytes) {
  const ElementLayout layout = value_[key].layout;
  const bool may_differ = limits_.worthwhile > 0 && chunk.size() >= kLeastBytes;
  if (const Chain chain = may_differ ? history_.earlier(value_[key], index) : Chain();
      !chain.empty()) {
    const auto most_read = limits_.chunk_share * static_cast<double>(chunk.size());
    const Job job{key,
                  layout,
                  chunk,
                  room,
                  bytes,
                  static_cast<double>(estimate_planes(chunk, {}, layout)),
                  static_cast<std::uint64_t>(most_read)};
    if (const std::optional<Record> record = after_last(job, chain)) return *record;
    if (const std::optional<Record> record = after_whole(job, chain)) return *record;
  }
  encode_whole(chunk, layout, bytes);
  claim(key, chunk.size(), bytes.size());
  const auto size = static_cast<std::uint32_t>(bytes.size());
  return {.size = size, .trend = {.mean_size = size}};
}

/// The smallest record, while the chain has room for it.
std::optional<Record> ChunkEncoder::after_last(const Job& job, const Chain& chain) {
  const Cost cost = cost_of(chain);
  const Trend& trend = chain.back().record->trend;
  const auto fits = [&](std::uint32_t size, std::uint32_t effort) {
    return chain.size() == 1 ||
           (cost.bytes + size <= job.most_read && cost.effort + effort <= kMostEffort);
  };
  // Differences shrink as training goes on, so one that would just miss is tried.
  if (!fits(trend.step_size - trend.step_size / 8, trend.step_effort)) return std::nullopt;
  if (excess_of(job.key, job.chunk.size(), cost.bytes + trend.step_size) >
      std::max<std::int64_t>(spare_bytes_, 0))
    return std::nullopt;
  std::optional<Record> record = difference(job, chain);
  if (!record || !fits(record->size, record->effort) ||
      !claim(job.key, job.chunk.size(), cost.bytes + record->size))
    return std::nullopt;
  record->trend =
      with_version({trend.versions, trend.mean_size, record->size, record->effort}, record->size);
  return record;
}

/// A larger record, which starts a short chain again. As the weights drift, a new whole one becomes
/// the better start: when this record and those that can follow it would raise the mean so far.
std::optional<Record> ChunkEncoder::after_whole(const Job& job, const Chain& chain) {
  if (chain.size() == 1) return std::nullopt;
  std::optional<Record> record = difference(job, std::span(chain).first(1));
  if (!record) return std::nullopt;
  const Trend& trend = chain.back().record->trend;
  const std::uint64_t read_bytes = chain.front().record->size + record->size;
  const std::uint64_t followers = std::min<std::uint64_t>(
      (job.most_read - std::min(read_bytes, job.most_read)) / std::max(trend.step_size, 1U),
      (kMostEffort - record->effort) / std::max(trend.step_effort, 1U));
  const std::uint64_t mean = (record->size + followers * trend.step_size) / (followers + 1);
  // A run may end before a new start has paid for itself, so a near tie goes to the difference.
  if (mean > trend.mean_size + trend.mean_size / 8 || !claim(job.key, job.chunk.size(), read_bytes))
    return std::nullopt;
  record->trend = with_version(trend, record->size);
  return record;
}

/// From the end of `chain`, if that is intact and the difference is worthwhile.
std::optional<Record> ChunkEncoder::difference(const Job& job, std::span<const Link> chain) const {
  if (!History::decode(chain, job.base)) return std::nullopt;
  // Byte planes know nothing of exponents, so their estimate is up to twice too high.
  const double most = limits_.worthwhile * job.whole_size;
  const auto estimate = static_cast<double>(estimate_planes(job.chunk, job.base, job.layout));
  if (estimate >= std::min(job.whole_size, 2 * most)) return std::nullopt;
  const unsigned effort = encode_difference(job.chunk, job.base, job.layout, job.bytes);
  if (static_cast<double>(job.bytes.size()) >= most) return std::nullopt;
  return Record{.size = static_cast<std::uint32_t>(job.bytes.size()),
                .base = chain.back().ref,
                .effort = effort};
}

}  // namespace tensorkeep::store
