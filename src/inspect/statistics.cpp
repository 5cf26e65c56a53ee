#include "inspect/statistics.hpp"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "io/mover.hpp"
#include "io/parallel.hpp"
#include "tensorkeep/text.hpp"
#include "value/expansion.hpp"
#include "value/number_kernels.hpp"
#include "value/numbers.hpp"
#include "value/paths.hpp"
#include "value/views.hpp"

namespace tensorkeep {
namespace {

struct Moments {
  std::uint64_t finite = 0;
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;
  double min = std::numeric_limits<double>::infinity();
  double max = -min;
  double mean = 0;
  double squares = 0;  ///< The sum of squared distances from the mean.

  // Chan's update, which stays accurate when the mean is far larger than the spread.
  void merge(const Moments& other) {
    nans += other.nans;
    infinities += other.infinities;
    if (other.finite == 0) return;
    const double weight =
        static_cast<double>(other.finite) / static_cast<double>(finite + other.finite);
    const double gap = other.mean - mean;
    squares += other.squares + (finite > 0 ? gap * gap * static_cast<double>(finite) * weight : 0);
    mean += gap * weight;
    finite += other.finite;
    min = std::min(min, other.min);
    max = std::max(max, other.max);
  }
};

Moments moments_of(std::vector<double>& values) {
  Moments result;
  kernels::Spread spread = kernels::spread_of(values);
  if (!std::isfinite(spread.mean)) {
    result.nans = std::erase_if(values, [](double value) { return std::isnan(value); });
    result.infinities = std::erase_if(values, [](double value) { return std::isinf(value); });
    if (values.empty()) return result;
    spread = kernels::spread_of(values);
  }
  result.finite = values.size();
  result.min = spread.min;
  result.max = spread.max;
  result.mean = spread.mean;
  result.squares = spread.squares;
  return result;
}

bool holds_real_numbers(const Tensor& tensor) {
  const Category category = info(tensor.dtype).category;
  return tensor.storage && tensor.layout == Layout::Strided && category != Category::Complex &&
         category != Category::Bits && category != Category::Quantized;
}

/// Calls `use(tensor's index, chunk's index, some of its numbers)` for all the tensors' numbers.
/// Calls for one chunk come in order, and those for different chunks at any time.
template <class Use>
void for_all_numbers(const std::vector<Statistics>& all, const Use& use) {
  static constexpr std::size_t kStepBytes = std::size_t{8} << 10;
  std::vector<Transfer> transfers;
  for (std::size_t i = 0; i < all.size(); ++i) {
    const Tensor& tensor = *all[i].tensor;
    const auto consume = [&use, &tensor, i](std::uint64_t offset,
                                            std::span<const std::byte> bytes) {
      thread_local std::vector<double> values;
      for (std::size_t at = 0; at < bytes.size(); at += kStepBytes) {
        decode(tensor.dtype, bytes.subspan(at, std::min(kStepBytes, bytes.size() - at)), values);
        use(i, offset / kChunkBytes, values);
      }
    };
    transfers.push_back(
        {.from = tensor.is_dense() ? values_of(tensor, tensor.strides) : row_major(tensor),
         .consumer = consume});
  }
  run_transfers(transfers, [&](std::size_t i) { return in_quotes(all[i].path); });
}

void add_histograms(std::vector<Statistics>& all, std::size_t bins) {
  for (Statistics& one : all) one.histogram.resize(bins);
  std::mutex mutex;
  for_all_numbers(all, [&](std::size_t i, std::size_t /*chunk*/,
                           const std::vector<double>& values) {
    Statistics& one = all[i];
    const double scale = static_cast<double>(bins) / (one.max - one.min);
    std::vector<std::uint64_t> counts(bins);
    for (const double value : values) {
      const double bin = (value - one.min) * scale;
      if (std::isfinite(value))
        ++counts[bin > 0 ? static_cast<std::size_t>(std::min(bin, static_cast<double>(bins - 1)))
                         : 0];
    }
    const std::scoped_lock lock(mutex);
    std::ranges::transform(counts, one.histogram, one.histogram.begin(), std::plus());
  });
}

}  // namespace

std::vector<Statistics> statistics_of(Node& root, std::size_t histogram_bins) {
  check_expansion(root);
  std::vector<Statistics> all;
  for (const auto& [path, node] : named_tensors(root)) {
    const Tensor* tensor = node->as<Tensor>();
    if (holds_real_numbers(*tensor)) all.push_back({path, tensor});
    for (const auto& [name, part] : tensor->parts) {
      const Tensor* inner = part->as<Tensor>();
      if (inner && holds_real_numbers(*inner)) all.push_back({join_path(path, name), inner});
    }
  }
  // Chunks are merged in order, so that the result does not depend on the threads.
  std::vector<std::vector<Moments>> chunks;
  for (const Statistics& one : all)
    chunks.emplace_back(row_major(*one.tensor)->size() / kChunkBytes + 1);
  for_all_numbers(all, [&](std::size_t i, std::size_t chunk, std::vector<double>& values) {
    chunks[i][chunk].merge(moments_of(values));
  });
  for (std::size_t i = 0; i < all.size(); ++i) {
    Moments total;
    for (const Moments& chunk : chunks[i]) total.merge(chunk);
    Statistics& one = all[i];
    one.finite = total.finite;
    one.nans = total.nans;
    one.infinities = total.infinities;
    if (total.finite == 0) continue;
    one.min = total.min;
    one.max = total.max;
    one.mean = total.mean;
    if (total.finite > 1)
      one.deviation = std::sqrt(total.squares / static_cast<double>(total.finite - 1));
  }
  if (histogram_bins > 0) add_histograms(all, histogram_bins);
  return all;
}

}  // namespace tensorkeep
