#include "store/codec/sparse_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "store/codec/sparse_kernels.cpp"
#include <hwy/foreach_target.h>

#include "store/codec/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tensorkeep::store::HWY_NAMESPACE {
namespace {

using namespace sparse;

template <class Mask>
HWY_INLINE std::size_t keep(Vector items, Mask wanted, std::uint32_t* out) {
  hn::StoreU(pack(items, wanted), kLanes, out);
  return hn::CountTrue(kLanes, wanted);
}

template <class Word>
std::size_t find_changes_of(ByteSpan chunk, ByteSpan base, std::size_t enough, std::uint32_t* out) {
  const std::size_t count = chunk.size() / sizeof(Word);
  std::size_t found = 0;
  std::size_t i = 0;
  for (; i + hn::Lanes(kLanes) <= count; i += hn::Lanes(kLanes)) {
    if (found >= enough) return found;
    found += keep(hn::Add(hn::Iota(kLanes, 0), all(i)),
                  hn::Ne(load_words<Word>(chunk.data(), i), load_words<Word>(base.data(), i)),
                  out + found);
  }
  for (; i < count; ++i) {
    if (word_at<Word>(chunk.data(), i) != word_at<Word>(base.data(), i)) out[found++] = i;
  }
  return found;
}

template <class Word>
std::size_t mark_small_of(ByteSpan words, ElementLayout layout, std::uint32_t limit,
                          std::uint32_t* out) {
  const std::size_t count = words.size() / sizeof(Word);
  std::size_t found = 0;
  std::size_t i = 0;
  const Vector first_positions = hn::Iota(kLanes, 0);
  for (; i + hn::Lanes(kLanes) <= count; i += hn::Lanes(kLanes)) {
    const Vector exponent =
        hn::And(hn::ShiftRightSame(load_words<Word>(words.data(), i), layout.exponent_shift()),
                all(layout.exponent_mask()));
    found += keep(hn::Or(hn::ShiftLeft<kPositionBits>(exponent), hn::Add(first_positions, all(i))),
                  is_less(exponent, all(limit)), out + found);
  }
  for (; i < count; ++i) {
    const std::uint32_t exponent =
        word_at<Word>(words.data(), i) >> layout.exponent_shift() & layout.exponent_mask();
    if (exponent < limit) out[found++] = exponent << kPositionBits | i;
  }
  return found;
}

std::size_t find_changes_here(ByteSpan chunk, ByteSpan base, ElementLayout layout,
                              std::size_t enough, std::uint32_t* out) {
  return layout.width == 2 ? find_changes_of<std::uint16_t>(chunk, base, enough, out)
                           : find_changes_of<std::uint32_t>(chunk, base, enough, out);
}

std::size_t mark_small_here(ByteSpan words, ElementLayout layout, std::uint32_t limit,
                            std::uint32_t* out) {
  return layout.width == 2 ? mark_small_of<std::uint16_t>(words, layout, limit, out)
                           : mark_small_of<std::uint32_t>(words, layout, limit, out);
}

std::size_t take_marks_here(std::span<std::uint32_t> marks, std::uint32_t least,
                            std::uint32_t* out) {
  const std::uint32_t least_mark = least << kPositionBits;
  std::size_t found = 0;
  std::size_t i = 0;
  for (; i + hn::Lanes(kLanes) <= marks.size(); i += hn::Lanes(kLanes)) {
    const Vector mark = hn::LoadU(kLanes, &marks[i]);
    const auto stays = is_less(mark, all(least_mark));
    keep(mark, stays, &marks[i - found]);
    found += keep(mark, hn::Not(stays), out + found);
  }
  for (; i < marks.size(); ++i)
    (marks[i] < least_mark ? marks[i - found] : out[found++]) = std::uint32_t{marks[i]};
  return found;
}

}  // namespace
}  // namespace tensorkeep::store::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorkeep::store {

HWY_EXPORT(find_changes_here);
HWY_EXPORT(mark_small_here);
HWY_EXPORT(take_marks_here);

std::size_t sparse::find_changes(ByteSpan chunk, ByteSpan base, ElementLayout layout,
                                 std::size_t enough, std::uint32_t* out) {
  return HWY_DYNAMIC_DISPATCH(find_changes_here)(chunk, base, layout, enough, out);
}

std::size_t sparse::mark_small(ByteSpan words, ElementLayout layout, std::uint32_t limit,
                               std::uint32_t* out) {
  return HWY_DYNAMIC_DISPATCH(mark_small_here)(words, layout, limit, out);
}

std::size_t sparse::take_marks(std::span<std::uint32_t> marks, std::uint32_t least,
                               std::uint32_t* out) {
  return HWY_DYNAMIC_DISPATCH(take_marks_here)(marks, least, out);
}

}  // namespace tensorkeep::store
#endif
