#include "store/codec/dense_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "store/codec/dense_kernels.cpp"
#include <hwy/foreach_target.h>

#include "store/codec/lanes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tensorkeep::store::HWY_NAMESPACE {
namespace {

using namespace dense;

/// The most plain bits that go through a state at once.
constexpr int kBitsAtOnce = 15;

HWY_INLINE Vector low_bits(Vector value, Vector count) {
  return hn::Sub(value, hn::Shl(hn::Shr(value, count), count));
}

HWY_INLINE Vector at_most(Vector value, std::int32_t most) {
  return hn::BitCast(kLanes, hn::Min(as_signed(value), hn::Set(kSignedLanes, most)));
}

/// max(value - amount, 0)
HWY_INLINE Vector reduced(Vector value, Vector amount) {
  return hn::BitCast(kLanes, hn::Max(as_signed(hn::Sub(value, amount)), hn::Zero(kSignedLanes)));
}

HWY_INLINE Vector look_up(const std::int32_t* table, Vector index) {
  return hn::BitCast(kLanes, hn::GatherIndex(kSignedLanes, table, as_signed(index)));
}

HWY_INLINE Vector context_of(Vector old, const Rows& rows) {
  const Vector exponent = hn::And(hn::ShiftRightSame(old, rows.layout.exponent_shift()),
                                  all(rows.layout.exponent_mask()));
  return at_most(reduced(all(rows.top_exponent), exponent), kContexts - 1);
}

HWY_INLINE Vector plain_bits_of(Vector symbol) {
  return reduced(hn::ShiftRight<2>(symbol), all(1));
}

template <class Word>
HWY_INLINE auto change_at(const Rows& rows, const std::byte* chunk, std::size_t i) {
  constexpr int kUnused = 32 - 8 * sizeof(Word);
  const Vector change = hn::Sub(load_words<Word>(chunk, i), load_words<Word>(rows.base, i));
  return hn::ShiftRight<kUnused>(hn::ShiftLeft<kUnused>(as_signed(change)));
}

template <class Word>
void find_keys_of(const Rows rows, const std::byte* chunk, std::uint16_t* keys) {
  const hn::RebindToFloat<decltype(kLanes)> floats;
  for (std::size_t i = 0; i < rows.count; i += hn::Lanes(kLanes)) {
    const auto change = change_at<Word>(rows, chunk, i);
    const Vector size = hn::BitCast(kLanes, hn::Abs(change));
    // A float's exponent is a logarithm. With the second highest bit clear, it cannot round up.
    const Vector half = hn::AndNot(hn::ShiftRight<2>(size), hn::ShiftRight<1>(size));
    const Vector as_float = hn::BitCast(kLanes, hn::ConvertTo(floats, as_signed(half)));
    const Vector bits = reduced(hn::ShiftRight<23>(as_float), all(127));
    const Vector bucket = hn::Add(hn::Add(bits, bits), hn::Shr(size, bits));
    const Vector symbol =
        hn::Or(hn::Add(bucket, bucket), hn::ShiftRight<31>(hn::BitCast(kLanes, change)));
    const Vector context = context_of(load_words<Word>(rows.base, i), rows);
    store_words<std::uint16_t>(hn::Add(hn::Mul(context, all(kSymbols)), symbol), keys, i);
  }
}

/// Moves 16 bits to the stream from each state that is above `most`.
HWY_INLINE Vector spill(Vector state, Vector most, std::uint16_t*& stream) {
  const auto is_full = is_less(most, state);
  store_words<std::uint16_t>(pack(state, is_full), stream, 0);
  stream += hn::CountTrue(kLanes, is_full);
  return hn::IfThenElse(is_full, hn::ShiftRight<16>(state), state);
}

HWY_INLINE Vector push_bits(Vector state, Vector value, Vector count, std::uint16_t*& stream) {
  state = spill(state, hn::Shr(all(INT32_MAX), count), stream);
  return hn::Or(hn::Shl(state, count), low_bits(value, count));
}

HWY_INLINE Vector push_symbol(Vector state, Vector entry, std::uint16_t*& stream) {
  const hn::RebindToFloat<decltype(kLanes)> floats;
  const Vector frequency = hn::And(entry, all(0xFFFF));
  state = spill(state, hn::Sub(hn::ShiftLeft<31 - kScaleBits>(frequency), all(1)), stream);
  // The quotient has 21 bits, so with this bias the floats give it or one less.
  const auto ratio =
      hn::Div(hn::ConvertTo(floats, as_signed(state)), hn::ConvertTo(floats, as_signed(frequency)));
  Vector quotient =
      hn::BitCast(kLanes, hn::ConvertTo(kSignedLanes, hn::Sub(ratio, hn::Set(floats, 0.5F))));
  Vector remainder = hn::Sub(state, hn::Mul(quotient, frequency));
  const auto is_right = is_less(remainder, frequency);
  quotient = hn::IfThenElse(is_right, quotient, hn::Add(quotient, all(1)));
  remainder = hn::IfThenElse(is_right, remainder, hn::Sub(remainder, frequency));
  return hn::Add(hn::Add(hn::ShiftLeft<kScaleBits>(quotient), remainder),
                 hn::ShiftRight<16>(entry));
}

// rANS is a stack, so this does what decode_of() does, backwards.
template <class Word>
std::size_t encode_of(const Rows rows, const std::byte* chunk, const std::uint16_t* keys,
                      const std::int32_t* table, States& result, std::uint16_t* const begin) {
  std::uint16_t* stream = begin;
  HWY_ALIGN States states;
  states.fill(kLeastState);
  const std::size_t lanes = hn::Lanes(kLanes);
  for (std::size_t row = rows.count; row > 0;) {
    row -= kStates;
    // This is faster than a gather, since it does not wait for the states.
    HWY_ALIGN States entries;
    for (std::size_t i = 0; i < kStates; ++i) entries[i] = table[keys[row + i]];
    for (int shift = sizeof(Word) == 4 ? kBitsAtOnce : 0; shift >= 0; shift -= kBitsAtOnce) {
      for (std::size_t i = 0; i < kStates; i += lanes) {
        const Vector symbol = hn::And(load_words<std::uint16_t>(keys, row + i), all(kSymbols - 1));
        const Vector size = hn::BitCast(kLanes, hn::Abs(change_at<Word>(rows, chunk, row + i)));
        const Vector count = at_most(reduced(plain_bits_of(symbol), all(shift)), kBitsAtOnce);
        const Vector state = hn::Load(kLanes, &states[i]);
        hn::Store(push_bits(state, hn::ShiftRightSame(size, shift), count, stream), kLanes,
                  &states[i]);
      }
    }
    for (std::size_t i = 0; i < kStates; i += lanes) {
      const Vector entry = hn::Load(kLanes, &entries[i]);
      hn::Store(push_symbol(hn::Load(kLanes, &states[i]), entry, stream), kLanes, &states[i]);
    }
  }
  result = states;
  return stream - begin;
}

/// Undoes spill().
HWY_INLINE Vector refill(Vector state, const std::uint16_t*& stream) {
  const auto is_low = is_less(state, all(kLeastState));
  stream -= hn::CountTrue(kLanes, is_low);
  const Vector unit = spread(load_words<std::uint16_t>(stream, 0), is_low);
  return hn::IfThenElse(is_low, hn::Or(hn::ShiftLeft<16>(state), unit), state);
}

template <class Word>
bool decode_of(const Rows rows, const std::int32_t* table, const States& first,
               std::span<const std::uint16_t> units, std::byte* chunk) {
  const std::uint16_t* stream = units.data() + units.size();
  HWY_ALIGN States states = first;
  HWY_ALIGN States symbols;
  HWY_ALIGN States sizes;
  const std::size_t lanes = hn::Lanes(kLanes);
  for (std::size_t row = 0; row < rows.count; row += kStates) {
    if (stream < units.data()) return false;
    for (std::size_t i = kStates; i > 0;) {
      i -= lanes;
      const Vector state = hn::Load(kLanes, &states[i]);
      const Vector context = context_of(load_words<Word>(rows.base, row + i), rows);
      const Vector entry = look_up(
          table, hn::Or(hn::ShiftLeft<kScaleBits>(context), hn::And(state, all(kScale - 1))));
      const Vector frequency = hn::And(hn::ShiftRight<12>(entry), all(0xFFF));
      const Vector popped = hn::Add(hn::Mul(frequency, hn::ShiftRight<kScaleBits>(state)),
                                    hn::And(entry, all(0xFFF)));
      hn::Store(refill(popped, stream), kLanes, &states[i]);
      const Vector symbol = hn::ShiftRight<24>(entry);
      const Vector bits = plain_bits_of(symbol);
      hn::Store(symbol, kLanes, &symbols[i]);
      hn::Store(hn::Shl(hn::Sub(hn::ShiftRight<1>(symbol), hn::Add(bits, bits)), bits), kLanes,
                &sizes[i]);
    }
    for (int shift = 0; shift <= (sizeof(Word) == 4 ? kBitsAtOnce : 0); shift += kBitsAtOnce) {
      for (std::size_t i = kStates; i > 0;) {
        i -= lanes;
        const Vector state = hn::Load(kLanes, &states[i]);
        const Vector bits = plain_bits_of(hn::Load(kLanes, &symbols[i]));
        const Vector count = at_most(reduced(bits, all(shift)), kBitsAtOnce);
        const Vector plain = hn::ShiftLeftSame(low_bits(state, count), shift);
        hn::Store(hn::Or(hn::Load(kLanes, &sizes[i]), plain), kLanes, &sizes[i]);
        hn::Store(refill(hn::Shr(state, count), stream), kLanes, &states[i]);
      }
    }
    for (std::size_t i = 0; i < kStates; i += lanes) {
      const Vector old = load_words<Word>(rows.base, row + i);
      const Vector size = hn::Load(kLanes, &sizes[i]);
      const auto is_down = hn::TestBit(hn::Load(kLanes, &symbols[i]), all(1));
      store_words<Word>(hn::IfThenElse(is_down, hn::Sub(old, size), hn::Add(old, size)), chunk,
                        row + i);
    }
  }
  return stream == units.data();
}

void find_keys_here(const Rows& rows, const std::byte* chunk, std::uint16_t* keys) {
  if (rows.layout.width == 2) return find_keys_of<std::uint16_t>(rows, chunk, keys);
  find_keys_of<std::uint32_t>(rows, chunk, keys);
}

std::size_t encode_here(const Rows& rows, const std::byte* chunk, const std::uint16_t* keys,
                        const std::int32_t* table, States& states, std::uint16_t* stream) {
  return rows.layout.width == 2
             ? encode_of<std::uint16_t>(rows, chunk, keys, table, states, stream)
             : encode_of<std::uint32_t>(rows, chunk, keys, table, states, stream);
}

bool decode_here(const Rows& rows, const std::int32_t* table, const States& states,
                 std::span<const std::uint16_t> stream, std::byte* chunk) {
  return rows.layout.width == 2 ? decode_of<std::uint16_t>(rows, table, states, stream, chunk)
                                : decode_of<std::uint32_t>(rows, table, states, stream, chunk);
}

}  // namespace
}  // namespace tensorkeep::store::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorkeep::store {

HWY_EXPORT(find_keys_here);
HWY_EXPORT(encode_here);
HWY_EXPORT(decode_here);

void dense::find_keys(const Rows& rows, const std::byte* chunk, std::uint16_t* keys) {
  HWY_DYNAMIC_DISPATCH(find_keys_here)(rows, chunk, keys);
}

std::size_t dense::encode(const Rows& rows, const std::byte* chunk, const std::uint16_t* keys,
                          const std::int32_t* table, States& states, std::uint16_t* stream) {
  return HWY_DYNAMIC_DISPATCH(encode_here)(rows, chunk, keys, table, states, stream);
}

bool dense::decode(const Rows& rows, const std::int32_t* table, States states,
                   std::span<const std::uint16_t> stream, std::byte* chunk) {
  return HWY_DYNAMIC_DISPATCH(decode_here)(rows, table, states, stream, chunk);
}

}  // namespace tensorkeep::store
#endif
