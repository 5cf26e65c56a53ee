#include "store/codec/planes.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <new>

#define ZSTD_STATIC_LINKING_ONLY  // For the name of one parameter.
#include <zstd.h>

#include "base/little_endian.hpp"
#include "store/codec/plane_kernels.hpp"

namespace tensorkeep::store {
namespace {

using namespace planes;

constexpr std::uint8_t kRotated = 1;
constexpr std::uint8_t kDifference = 2;

ElementLayout fitting(ElementLayout layout, std::size_t size) {
  return size % layout.width == 0 ? layout : ElementLayout{};
}

/// What a sample says of one plane.
struct EntropyEstimate {
  double bits = 8;  ///< For each byte, once it is coded.
  bool has_runs = false;
};

std::array<EntropyEstimate, 8> survey(ByteSpan chunk, ByteSpan base, ElementLayout layout) {
  constexpr std::size_t kSamples = 1024;
  static const auto kWeights = [] {
    std::array<float, kSamples + 1> weights{};
    for (std::size_t n = 1; n <= kSamples; ++n)
      weights[n] = static_cast<float>(static_cast<double>(n) * std::log2(n));
    return weights;
  }();
  const std::size_t count = chunk.size() / layout.width;
  const std::size_t samples = std::min(count, kSamples);
  std::array<std::array<std::uint16_t, 256>, 8> seen{};
  dispatch(layout, !base.empty(), [&]<class Word, Transform kTransform>() {
    // In short runs, which share cache lines.
    constexpr std::size_t kRun = 16;
    const std::size_t gap = (count - samples) / (kSamples / kRun);
    for (std::size_t i = 0; i < samples; ++i) {
      const Word word = forward<Word, kTransform>(chunk.data(), base.data(), i + i / kRun * gap);
      for (std::size_t plane = 0; plane < sizeof(Word); ++plane)
        ++seen[plane][word >> 8 * plane & 0xFF];
    }
  });
  std::array<EntropyEstimate, 8> estimates;
  for (std::size_t plane = 0; plane < layout.width && samples > 0; ++plane) {
    float weight = 0;
    for (const std::uint16_t times : seen[plane]) weight += kWeights[times];
    // A sample this small makes noise look like 7.8 bits.
    const double entropy = (kWeights[samples] - weight) / static_cast<double>(samples);
    if (entropy > 7.6) continue;
    // A Huffman code takes at least a bit, which only matches can beat.
    const bool has_runs = std::ranges::max(seen[plane]) > samples * 98 / 100;
    estimates[plane] = {has_runs ? 2 * entropy : std::max(entropy, 1.0), has_runs};
  }
  return estimates;
}

template <class Context, std::size_t (*kFree)(Context*)>
struct Owned {
  explicit Owned(Context* made) : context(made, kFree) {
    if (!made) throw std::bad_alloc();
  }
  std::unique_ptr<Context, decltype(kFree)> context;
};

// Returns the size of the frame, or 0 if it does not fit.
std::size_t compress(std::string_view plane, bool find_matches, std::span<char> out) {
  thread_local const Owned<ZSTD_CCtx, ZSTD_freeCCtx> owned(ZSTD_createCCtx());
  ZSTD_CCtx* context = owned.context.get();
  // The lowest level all but skips the search for matches, and leaves the Huffman coder.
  ZSTD_CCtx_reset(context, ZSTD_reset_session_only);
  ZSTD_CCtx_setParameter(context, ZSTD_c_compressionLevel, find_matches ? 1 : ZSTD_minCLevel());
  ZSTD_CCtx_setParameter(context, ZSTD_c_literalCompressionMode, ZSTD_ps_enable);
  const std::size_t size =
      ZSTD_compress2(context, out.data(), out.size(), plane.data(), plane.size());
  return ZSTD_isError(size) ? 0 : size;
}

}  // namespace

std::size_t estimate_planes(ByteSpan chunk, ByteSpan base, ElementLayout layout) {
  layout = fitting(layout, chunk.size());
  const auto estimates = survey(chunk, base, layout);
  double bits = 0;
  for (const EntropyEstimate& plane : std::span(estimates).first(layout.width)) bits += plane.bits;
  return static_cast<std::size_t>(bits / 8 / layout.width * static_cast<double>(chunk.size()));
}

void encode_planes(ByteSpan chunk, ByteSpan base, ElementLayout layout, std::string& out) {
  constexpr std::size_t kWorthCoding = 64;
  layout = fitting(layout, chunk.size());
  const std::size_t count = chunk.size() / layout.width;
  char* planes = scratch<char, Planes>(chunk.size() + count);
  char* frame = planes + chunk.size();
  split(chunk, base, layout, planes);

  put(out, layout.width);
  put<std::uint8_t>(out, (is_rotated(layout) ? kRotated : 0) | (base.empty() ? 0 : kDifference));
  const auto estimates = survey(chunk, base, layout);
  for (std::size_t i = 0; i < layout.width; ++i) {
    std::string_view plane(planes + i * count, count);
    // Single bytes are text, masks or pickles, which repeat themselves.
    if (count >= kWorthCoding && (estimates[i].bits < 8 || layout.width == 1)) {
      const std::size_t size =
          compress(plane, estimates[i].has_runs || layout.width == 1, {frame, count - 1});
      if (size > 0) plane = {frame, size};
    }
    put<std::uint32_t>(out, plane.size());
    out += plane;
  }
}

void decode_planes(std::string_view record, bool is_difference, std::span<std::byte> chunk) {
  thread_local const Owned<ZSTD_DCtx, ZSTD_freeDCtx> owned(ZSTD_createDCtx());
  const auto flags = get<std::uint8_t>(record, 1);
  const ElementLayout layout{get<std::uint8_t>(record, 0),
                             static_cast<std::uint8_t>((flags & kRotated) != 0 ? 8 : 0)};
  if (!std::has_single_bit(layout.width) || layout.width > 8 || chunk.size() % layout.width != 0 ||
      (flags & ~kRotated) != (is_difference ? kDifference : 0)) {
    throw_malformed_record();
  }
  record.remove_prefix(2);
  const std::size_t count = chunk.size() / layout.width;
  char* room = scratch<char, Planes>(chunk.size());
  Planes planes{};
  for (std::size_t i = 0; i < layout.width; ++i) {
    const auto size = get<std::uint32_t>(record, 0);
    const std::string_view stored = record.substr(sizeof size, size);
    record.remove_prefix(sizeof size + stored.size());
    planes[i] = stored.size() == count ? stored.begin() : room + i * count;
    if (stored.size() == count) continue;
    if (ZSTD_decompressDCtx(owned.context.get(), room + i * count, count, stored.data(),
                            stored.size()) != count)
      throw_malformed_record();
  }
  join(planes, layout, is_difference, chunk);
}

}  // namespace tensorkeep::store
