#include "store/codec/sparse.hpp"

#include "store/codec/bits.hpp"
#include "store/codec/sparse_kernels.hpp"

namespace tensorkeep::store {
namespace {

using namespace sparse;

/// Exponents below the limit make classes of one each, but for the last, which has all the rest.
constexpr std::uint32_t kSmallClasses = 6;
constexpr std::uint32_t kPositionMask = (1U << kPositionBits) - 1;
constexpr unsigned kMagnitudeLowBits = 1;

using Numbers = std::span<const std::uint32_t>;

/// The Rice parameter for the gaps between `count` of `total` places.
unsigned rice_bits(std::size_t count, std::size_t total) {
  return std::bit_width((total - count) / std::max<std::size_t>(count, 1) * 15 / 32);
}

/// Some of `total` places, in ascending order.
void put_places(BitWriter& bits, Numbers places, std::size_t total) {
  bits.put_magnitude(places.size() + 1, 2);
  const unsigned low_bits = rice_bits(places.size(), total);
  std::uint32_t next = 0;
  for (const std::uint32_t place : places) {
    bits.put_rice(place - next, low_bits);
    next = place + 1;
  }
}

template <class Use>
Numbers take_places(BitReader& bits, std::size_t total) {
  const std::size_t count = bits.take_magnitude(2) - 1;
  if (count > total) throw_malformed_record();
  const unsigned low_bits = rice_bits(count, total);
  const std::span places(scratch<std::uint32_t, Use>(count), count);
  std::uint64_t next = 0;
  for (std::uint32_t& place : places) {
    next += bits.take_rice(low_bits);
    place = static_cast<std::uint32_t>(next++);
  }
  if (next > total) throw_malformed_record();
  return places;
}

/// The changes in one class, by their places among its members.
class ClassChanges {
 public:
  void add(std::uint32_t place, std::int32_t change) {
    if (change != 1 && change != -1) large_.push_back(changes_.size());
    places_.push_back(place);
    changes_.push_back(change);
  }

  /// Most changes are of one unit, and take a bit for their direction alone.
  void flush(BitWriter& bits, std::size_t members) {
    put_places(bits, places_, members);
    put_places(bits, large_, places_.size());
    for (const std::int32_t change : changes_) bits.put(change < 0 ? 1 : 0, 1);
    for (const std::uint32_t i : large_)
      bits.put_magnitude(std::abs(std::int64_t{changes_[i]}) - 1, kMagnitudeLowBits);
    places_.clear();
    large_.clear();
    changes_.clear();
  }

 private:
  std::vector<std::uint32_t> places_;
  std::vector<std::uint32_t> large_;
  std::vector<std::int32_t> changes_;
};

/// `position_of` turns a place among the class's members into one in the chunk.
template <class Word, class PositionOf>
void apply_class(BitReader& bits, std::size_t members, const PositionOf& position_of,
                 std::byte* chunk) {
  const Numbers places = take_places<struct Changed>(bits, members);
  const Numbers large = take_places<struct Large>(bits, places.size());
  auto* directions = scratch<std::uint32_t, struct Directions>(places.size());
  const auto add = [&](std::size_t i, std::uint32_t units) {
    const std::size_t position = position_of(places[i]);
    const auto word = static_cast<Word>(word_at<Word>(chunk, position) + directions[i] * units);
    std::memcpy(chunk + position * sizeof word, &word, sizeof word);
  };
  for (std::size_t i = 0; i < places.size(); ++i) {
    directions[i] = 1 - 2 * bits.take(1);
    add(i, 1);
  }
  for (const std::uint32_t i : large) add(i, bits.take_magnitude(kMagnitudeLowBits));
}

std::span<std::uint32_t> small_words(ByteSpan base, ElementLayout layout, std::uint32_t limit) {
  auto* marks = scratch<std::uint32_t, struct Small>(base.size() / layout.width + kSpareItems);
  return {marks, mark_small(base, layout, limit, marks)};
}

/// Calls `use` with the marks of each class of small words, from the highest exponent down.
template <class Use>
void for_each_class(std::span<std::uint32_t> small, std::uint32_t limit, const Use& use) {
  auto* members = scratch<std::uint32_t, struct Members>(small.size() + kSpareItems);
  for (std::uint32_t i = 1; i <= std::min(kSmallClasses, limit); ++i) {
    const std::uint32_t least = i == kSmallClasses ? 0 : limit - i;
    const std::size_t count = take_marks(small, least, members);
    small = small.first(small.size() - count);
    use(Numbers(members, count));
  }
}

template <class Word>
void encode_words(ByteSpan chunk, ByteSpan base, ElementLayout layout, Numbers changed,
                  BitWriter& bits) {
  const auto change_at = [&](std::size_t i) {
    return static_cast<std::make_signed_t<Word>>(word_at<Word>(chunk.data(), i) -
                                                 word_at<Word>(base.data(), i));
  };
  // Listing the small words takes time, so the others, which are most, go by their positions.
  const std::uint32_t limit = exponent_quantile(base, layout, 0.1);
  bits.put(limit, 8);
  ClassChanges changes;
  for (const std::uint32_t position : changed) {
    const Word old = word_at<Word>(base.data(), position);
    if ((old >> layout.exponent_shift() & layout.exponent_mask()) >= limit)
      changes.add(position, change_at(position));
  }
  changes.flush(bits, base.size() / sizeof(Word));
  for_each_class(small_words(base, layout, limit), limit, [&](Numbers members) {
    for (std::uint32_t place = 0; place < members.size(); ++place) {
      if (const auto change = change_at(members[place] & kPositionMask)) changes.add(place, change);
    }
    changes.flush(bits, members.size());
  });
}

template <class Word>
void apply_words(BitReader& bits, ElementLayout layout, std::span<std::byte> chunk) {
  const std::uint32_t limit = bits.take(8);
  const auto small = small_words(chunk, layout, limit);
  apply_class<Word>(bits, chunk.size() / sizeof(Word), std::identity(), chunk.data());
  for_each_class(small, limit, [&](Numbers members) {
    const auto position_of = [&](std::uint32_t place) { return members[place] & kPositionMask; };
    apply_class<Word>(bits, members.size(), position_of, chunk.data());
  });
}

}  // namespace

std::optional<std::size_t> encode_sparse(ByteSpan chunk, ByteSpan base, ElementLayout layout,
                                         std::size_t too_many, std::string& out) {
  auto* positions = scratch<std::uint32_t, struct Found>(base.size() / layout.width + kSpareItems);
  const Numbers changed(positions, find_changes(chunk, base, layout, too_many, positions));
  if (changed.size() >= too_many) return std::nullopt;
  BitWriter bits(out);
  const auto encode = layout.width == 2 ? encode_words<std::uint16_t> : encode_words<std::uint32_t>;
  encode(chunk, base, layout, changed, bits);
  bits.finish();
  return changed.size();
}

void apply_sparse(std::string_view difference, ElementLayout layout, std::span<std::byte> chunk) {
  BitReader bits(difference);
  if (layout.width == 2) return apply_words<std::uint16_t>(bits, layout, chunk);
  apply_words<std::uint32_t>(bits, layout, chunk);
}

}  // namespace tensorkeep::store
