#pragma once

#include <cstdint>
#include <string_view>

#include "tensorkeep/value.hpp"

namespace tensorkeep {

/// What one entry of a container, a list of paths or a report costs, in bytes of the budget.
constexpr std::uint64_t kEntryCost = 128;

/// Copying or scanning this many bytes of an array counts as one byte of the budget.
constexpr std::uint64_t kArrayDiscount = 4;

/// Text and bytes below this length have no identity: equal ones may or may not be one node.
constexpr std::size_t kShortString = 100;

/// Bounds the memory and time that one pass over a value takes, where sharing lets a small file ask
/// for any amount of both. Time counts as the bytes that could be filled in it.
class Budget {
 public:
  /// For a pass over a file of this size.
  explicit Budget(std::uint64_t input_bytes);
  /// For a pass over these values, which are measured only if the fixed part runs out.
  explicit Budget(Items roots);

  /// Throws FormatError, saying that `cause` is past the limit, once the budget is spent.
  void spend(std::uint64_t bytes, std::string_view cause);

  /// Spends what one more entry with this path takes.
  void spend_on_path(std::string_view path);

 private:
  void allow_for(std::uint64_t input_bytes);

  std::uint64_t left_;
  Items unmeasured_;
};

/// The length of a string or integer that is not short, and else zero.
std::uint64_t long_length(const Node& node);

/// a * b, or the largest number if that overflows.
std::uint64_t saturating_product(std::uint64_t a, std::uint64_t b);

}  // namespace tensorkeep
