#include "value/overflow.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include <fmt/format.h>

#include "tensorkeep/error.hpp"
#include "value/number_kernels.hpp"
#include "value/numbers.hpp"
#include "value/views.hpp"

// Without its sign, a float's code grows with its value. So the values that overflow are one range
// of codes, and finding them takes no decoding. Integers are decoded, and compared as numbers.
namespace tensorkeep {
namespace {

double value_of(DType dtype, std::uint64_t code) {
  std::vector<double> value;
  decode(dtype, std::as_bytes(std::span(&code, 1)).first(info(dtype).size), value);
  return value.front();
}

std::uint64_t sign_bit(DType dtype) { return std::uint64_t{1} << (8 * info(dtype).size - 1); }

/// The first code of a positive value for which `holds` is true, as it must be of all after it.
template <class Predicate>
std::uint64_t first_code(DType dtype, const Predicate& holds) {
  std::uint64_t low = 0;
  for (std::uint64_t high = sign_bit(dtype); low < high;) {
    const std::uint64_t middle = low + (high - low) / 2;
    if (holds(value_of(dtype, middle))) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

struct CodeRange {
  std::uint64_t begin;
  std::uint64_t end;
};

CodeRange find_overflowing_codes(DType from, DType to) {
  const std::uint64_t past_largest =
      first_code(to, [](double value) { return !std::isfinite(value); });
  const double largest = value_of(to, past_largest - 1);
  const double halfway = largest + (largest - value_of(to, past_largest - 2)) / 2;
  // A tie goes to the even code, and torch narrows a double to a float first.
  const bool ties_overflow = past_largest % 2 == 0;
  const auto overflows = [&](double value) {
    if (to != DType::Float32) value = static_cast<float>(value);
    return std::isnan(value) || value > halfway || (value == halfway && ties_overflow);
  };
  const bool has_infinity = past_largest < sign_bit(to) && std::isinf(value_of(to, past_largest));
  const auto is_kept = [&](double value) {
    return std::isnan(value) || (has_infinity && std::isinf(value));
  };
  return {first_code(from, overflows), first_code(from, is_kept)};
}

CodeRange overflowing_codes(DType from, DType to) {
  thread_local std::map<std::pair<DType, DType>, CodeRange> known;
  const auto [entry, is_new] = known.try_emplace({from, to});
  if (is_new) entry->second = find_overflowing_codes(from, to);
  return entry->second;
}

/// The whole numbers from `low` up to, but without, `end`.
struct Interval {
  double low;
  double end;
};

/// For an integer, or a float that is_castable().
Interval interval_of(DType dtype) {
  if (!is_integer(dtype)) {
    const double end =
        dtype == DType::Float64
            ? HUGE_VAL
            : value_of(DType::Float64, overflowing_codes(DType::Float64, dtype).begin);
    return {1 - end, end};
  }
  const double count = std::ldexp(1, static_cast<int>(8 * info(dtype).size));
  return info(dtype).category == Category::Signed ? Interval{-count / 2, count / 2}
                                                  : Interval{0, count};
}

bool has_integer_outside(DType dtype, std::span<const std::byte> bytes, Interval interval) {
  thread_local std::vector<double> values;
  decode(dtype, bytes.first(bytes.size() - bytes.size() % info(dtype).size), values);
  return std::ranges::any_of(
      values, [&](double value) { return value < interval.low || value >= interval.end; });
}

class RangeCheckedStorage final : public DerivedStorage {
 public:
  RangeCheckedStorage(const StoragePtr& base, DType from, DType to, MismatchError error)
      : DerivedStorage(base, base->size()),
        from_(from),
        to_(to),
        element_size_(info(from).size),
        error_(std::move(error)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    base().read(offset, out);
    const std::size_t partial = (element_size_ - offset % element_size_) % element_size_;
    if (!overflows(out.subspan(std::min(partial, out.size())))) return;
    // Damage often looks like a huge value, and is the better explanation.
    base().verify_range(offset, out.size());
    throw MismatchError(error_);
  }

  void verify_range(std::uint64_t offset, std::uint64_t count) const override {
    base().verify_range(offset, count);
  }

 private:
  bool overflows(std::span<const std::byte> bytes) const {
    if (is_integer(from_)) return has_integer_outside(from_, bytes, interval_of(to_));
    const CodeRange overflowing = overflowing_codes(from_, to_);
    return kernels::has_magnitude_in(bytes, element_size_, overflowing.begin, overflowing.end);
  }

  DType from_;
  DType to_;
  std::size_t element_size_;
  MismatchError error_;
};

}  // namespace

bool can_overflow(DType from, DType to) {
  if (is_integer(from) && (is_integer(to) || is_castable(to))) {
    return interval_of(from).low < interval_of(to).low ||
           interval_of(from).end > interval_of(to).end;
  }
  if (from == to || to == DType::Float64 || !is_castable(from) || !is_castable(to)) return false;
  const CodeRange codes = overflowing_codes(from, to);
  return codes.begin < codes.end;
}

StoragePtr refuse_overflow(StoragePtr base, DType from, DType to, std::string_view subject,
                           Remedy remedy) {
  if (!can_overflow(from, to)) return base;
  return std::make_shared<RangeCheckedStorage>(
      base, from, to,
      MismatchError(fmt::format("{} has a value that is too large for {}", subject, info(to).name),
                    std::move(remedy)));
}

}  // namespace tensorkeep
