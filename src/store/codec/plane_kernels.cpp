#include "store/codec/plane_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "store/codec/plane_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

// The compiler vectorizes these loops, for each of Highway's instruction sets.
HWY_BEFORE_NAMESPACE();
namespace tensorkeep::store::planes::HWY_NAMESPACE {
namespace {

template <class Word, Transform kTransform>
HWY_NOINLINE void split_words(const std::byte* HWY_RESTRICT chunk,
                              const std::byte* HWY_RESTRICT base, std::size_t count,
                              char* HWY_RESTRICT planes) {
  // Plane by plane, since the compiler cannot tell that they do not overlap.
  for (std::size_t plane = 0; plane < sizeof(Word); ++plane, planes += count) {
    for (std::size_t i = 0; i < count; ++i)
      planes[i] = static_cast<char>(forward<Word, kTransform>(chunk, base, i) >> 8 * plane);
  }
}

template <class Word, Transform kTransform>
HWY_NOINLINE void join_words(Planes planes, std::size_t count, std::byte* HWY_RESTRICT chunk) {
  for (std::size_t i = 0; i < count; ++i) {
    Word word = 0;
    for (std::size_t plane = 0; plane < sizeof(Word); ++plane) {
      word |= static_cast<Word>(Word{static_cast<std::uint8_t>(planes[plane][i])} << 8 * plane);
    }
    if constexpr (kTransform == Transform::Rotate)
      word = static_cast<Word>(word >> 1 | word << (8 * sizeof(Word) - 1));
    if constexpr (kTransform == Transform::Subtract)
      word = static_cast<Word>(word_at<Word>(chunk, i) + (word >> 1 ^ -(word & 1)));
    std::memcpy(chunk + i * sizeof word, &word, sizeof word);
  }
}

void split_here(ByteSpan chunk, ByteSpan base, ElementLayout layout, char* out) {
  dispatch(layout, !base.empty(), [&]<class Word, Transform kTransform>() {
    split_words<Word, kTransform>(chunk.data(), base.data(), chunk.size() / sizeof(Word), out);
  });
}

void join_here(const Planes& planes, ElementLayout layout, bool is_difference,
               std::span<std::byte> chunk) {
  dispatch(layout, is_difference, [&]<class Word, Transform kTransform>() {
    join_words<Word, kTransform>(planes, chunk.size() / sizeof(Word), chunk.data());
  });
}

}  // namespace
}  // namespace tensorkeep::store::planes::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorkeep::store::planes {

HWY_EXPORT(split_here);
HWY_EXPORT(join_here);

void split(ByteSpan chunk, ByteSpan base, ElementLayout layout, char* out) {
  HWY_DYNAMIC_DISPATCH(split_here)(chunk, base, layout, out);
}

void join(const Planes& planes, ElementLayout layout, bool is_difference,
          std::span<std::byte> chunk) {
  HWY_DYNAMIC_DISPATCH(join_here)(planes, layout, is_difference, chunk);
}

}  // namespace tensorkeep::store::planes
#endif
