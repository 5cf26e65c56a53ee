#include "formats/pickle/latin1.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "formats/pickle/latin1.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tensorkeep::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#if HWY_TARGET != HWY_SCALAR
constexpr hn::FixedTag<std::uint8_t, 16> kBytes;
constexpr hn::FixedTag<std::uint8_t, 8> kHalf;
using Vector = hn::Vec<decltype(kBytes)>;

/// For each mask of eight bytes, the lanes to keep.
struct Shuffles {
  std::array<std::array<std::uint8_t, 16>, 256>
      of_pairs{};  ///< Each first, and a set one's second.
  std::array<std::array<std::uint8_t, 16>, 256> unset{};
};

constexpr Shuffles kShuffles = [] {
  Shuffles shuffles;
  for (unsigned mask = 0; mask < 256; ++mask) {
    for (unsigned lane = 0, set = 0; lane < 8; ++lane) {
      shuffles.of_pairs[mask][lane + set] = 2 * lane;
      if ((mask >> lane & 1) != 0) {
        shuffles.of_pairs[mask][lane + ++set] = 2 * lane + 1;
      } else {
        shuffles.unset[mask][lane - set] = lane;
      }
    }
  }
  return shuffles;
}();

HWY_INLINE Vector all(std::uint8_t value) { return hn::Set(kBytes, value); }
HWY_INLINE auto has(Vector bytes, std::uint8_t mask, std::uint8_t value) {
  return hn::Eq(hn::And(bytes, all(mask)), all(value));
}

template <class Mask>
HWY_INLINE std::array<std::uint8_t, 8> bits_of(Mask mask) {
  std::array<std::uint8_t, 8> bits{};
  hn::StoreMaskBits(kBytes, mask, bits.data());
  return bits;
}

HWY_INLINE Vector shuffled(Vector bytes, const std::array<std::uint8_t, 16>& lanes) {
  return hn::TableLookupBytes(bytes, hn::LoadU(kBytes, lanes.data()));
}
#endif

/// `out` has room for twice as many bytes. Returns the end of what it wrote.
std::uint8_t* encode_here(const std::uint8_t* in, std::size_t size, std::uint8_t* out) {
  std::size_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  for (; i + 16 <= size; i += 16) {
    const Vector codes = hn::LoadU(kBytes, in + i);
    const auto is_high = has(codes, 0x80, 0x80);
    const Vector first =
        hn::IfThenElse(is_high, hn::Or(hn::ShiftRight<6>(codes), all(0xC0)), codes);
    const Vector second = hn::And(codes, all(0xBF));
    const auto high = bits_of(is_high);
    hn::StoreU(shuffled(hn::InterleaveLower(kBytes, first, second), kShuffles.of_pairs[high[0]]),
               kBytes, out);
    out += 8 + std::popcount(high[0]);
    hn::StoreU(shuffled(hn::InterleaveUpper(kBytes, first, second), kShuffles.of_pairs[high[1]]),
               kBytes, out);
    out += 8 + std::popcount(high[1]);
  }
#endif
  for (; i < size; ++i) {
    out[0] = in[i] < 0x80 ? in[i] : 0xC0 | in[i] >> 6;
    out[1] = in[i] & 0xBF;
    out += 1 + (in[i] >> 7);
  }
  return out;
}

/// Returns the end of what it wrote, or null.
std::uint8_t* decode_here(const std::uint8_t* in, std::size_t size, std::uint8_t* out) {
  const auto is_lead = [](std::uint8_t code) { return (code & 0xFE) == 0xC2; };
  bool is_valid = !is_lead(in[size - 1]);
  const auto decode_one = [&](std::uint8_t previous, std::uint8_t code) {
    is_valid &= is_lead(previous) ? (code & 0xC0) == 0x80 : code < 0x80 || is_lead(code);
    *out = is_lead(previous) ? code | (previous & 1) << 6 : code;
    out += is_lead(code) ? 0 : 1;
  };
  decode_one(0, in[0]);
  std::size_t i = 1;
#if HWY_TARGET != HWY_SCALAR
  auto wrong = hn::FirstN(kBytes, 0);
  for (; i + 16 <= size; i += 16) {
    const Vector codes = hn::LoadU(kBytes, in + i);
    const Vector previous = hn::LoadU(kBytes, in + i - 1);
    const auto leads = has(codes, 0xFE, 0xC2);
    wrong = hn::Or(wrong, hn::Xor(has(codes, 0xC0, 0x80), has(previous, 0xFE, 0xC2)));
    wrong = hn::Or(wrong, hn::Xor(has(codes, 0xC0, 0xC0), leads));
    const Vector bytes = hn::Or(codes, hn::IfThenElseZero(has(previous, 0xFF, 0xC3), all(0x40)));
    const auto dropped = bits_of(leads);
    hn::StoreU(hn::LowerHalf(kHalf, shuffled(bytes, kShuffles.unset[dropped[0]])), kHalf, out);
    out += 8 - std::popcount(dropped[0]);
    const Vector upper = hn::ConcatUpperUpper(kBytes, bytes, bytes);
    hn::StoreU(hn::LowerHalf(kHalf, shuffled(upper, kShuffles.unset[dropped[1]])), kHalf, out);
    out += 8 - std::popcount(dropped[1]);
  }
  is_valid &= hn::AllFalse(kBytes, wrong);
#endif
  for (; i < size; ++i) decode_one(in[i - 1], in[i]);
  return is_valid ? out : nullptr;
}

std::uint32_t count_high_here(const std::uint8_t* in, std::size_t size) {
  std::uint32_t count = 0;
  for (std::size_t i = 0; i < size; ++i) count += in[i] >> 7;
  return count;
}

}  // namespace
}  // namespace tensorkeep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorkeep {

HWY_EXPORT(encode_here);
HWY_EXPORT(decode_here);
HWY_EXPORT(count_high_here);

namespace {

const std::uint8_t* codes_of(std::string_view text) {
  return reinterpret_cast<const std::uint8_t*>(text.data());
}

void encode(std::string_view bytes, std::string& text) {
  text.resize(2 * bytes.size());
  auto* out = reinterpret_cast<std::uint8_t*>(text.data());
  text.resize(HWY_DYNAMIC_DISPATCH(encode_here)(codes_of(bytes), bytes.size(), out) - out);
}

class EncodedStorage final : public Storage {
 public:
  explicit EncodedStorage(StoragePtr bytes) : bytes_(std::move(bytes)) {
    for (std::size_t i = 0; i * kStepBytes < bytes_->size(); ++i) {
      const std::string_view some = step(i);
      starts_.push_back(starts_.back() + some.size() +
                        HWY_DYNAMIC_DISPATCH(count_high_here)(codes_of(some), some.size()));
    }
  }

  std::uint64_t size() const override { return starts_.back(); }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    std::string text;
    for (std::size_t i = std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1;
         !out.empty(); ++i) {
      encode(step(i), text);
      const std::size_t count =
          text.copy(reinterpret_cast<char*>(out.data()), out.size(), offset - starts_[i]);
      out = out.subspan(count);
      offset += count;
    }
  }

 private:
  static constexpr std::size_t kStepBytes = std::size_t{16} << 10;

  std::string_view step(std::size_t index) const {
    return std::string_view(reinterpret_cast<const char*>(bytes_->data()), bytes_->size())
        .substr(index * kStepBytes, kStepBytes);
  }

  StoragePtr bytes_;
  std::vector<std::uint64_t> starts_{0};  ///< Of each step in the text, and then its end.
};

}  // namespace

std::string latin1_to_utf8(std::string_view bytes) {
  std::string text;
  encode(bytes, text);
  return text;
}

std::optional<std::size_t> utf8_to_latin1(std::string_view text, char* out) {
  if (text.empty()) return 0;
  auto* begin = reinterpret_cast<std::uint8_t*>(out);
  const std::uint8_t* end = HWY_DYNAMIC_DISPATCH(decode_here)(codes_of(text), text.size(), begin);
  return end ? std::optional<std::size_t>(end - begin) : std::nullopt;
}

std::optional<std::string> utf8_to_latin1(std::string_view text) {
  std::string bytes(text.size(), '\0');
  const std::optional<std::size_t> size = utf8_to_latin1(text, bytes.data());
  if (!size) return std::nullopt;
  bytes.resize(*size);
  return bytes;
}

StoragePtr latin1_as_utf8(StoragePtr bytes) {
  return std::make_shared<EncodedStorage>(std::move(bytes));
}

}  // namespace tensorkeep
#endif
