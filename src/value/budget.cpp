#include "value/budget.hpp"

#include <unordered_set>
#include <utility>

#include <fmt/format.h>

#include "base/limits.hpp"
#include "tensorkeep/error.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

// The fewest bytes that a file of these values could have. It is the same for a value that is about
// to be saved as for that value read back, so the two get the same budget.
std::uint64_t smallest_file(const Items& roots) {
  std::uint64_t bytes = 0;
  std::unordered_set<const Storage*> storages;
  for (Node* node : reachable(roots)) {
    bytes += long_length(*node);
    for_each_edge(*node, [&](const Node*) { ++bytes; });
    const auto* tensor = node->as<Tensor>();
    if (!tensor) continue;
    bytes += 1;
    // Only the parts of composite tensors are read in the passes that have a budget.
    for (const auto& [name, part] : tensor->parts) {
      const Tensor* dense = part->as<Tensor>();
      if (dense && dense->storage && storages.insert(dense->storage.get()).second) {
        bytes += dense->storage->size();
      }
    }
  }
  return bytes;
}

}  // namespace

Budget::Budget(std::uint64_t input_bytes) : left_(limits::kBudgetSlack) { allow_for(input_bytes); }

Budget::Budget(Items roots) : left_(limits::kBudgetSlack), unmeasured_(std::move(roots)) {}

void Budget::allow_for(std::uint64_t input_bytes) {
  left_ += std::min(saturating_product(input_bytes, limits::kBudgetFactor), UINT64_MAX / 2);
}

void Budget::spend(std::uint64_t bytes, std::string_view cause) {
  if (bytes > left_) allow_for(smallest_file(std::exchange(unmeasured_, {})));
  if (bytes > left_) {
    throw FormatError(
        fmt::format("{} would take more than {} times its size plus {} MiB, which is "
                    "past the limit",
                    cause, limits::kBudgetFactor, limits::kBudgetSlack >> 20));
  }
  left_ -= bytes;
}

void Budget::spend_on_path(std::string_view path) {
  spend(kEntryCost + path.size(), "listing what it holds");
}

std::uint64_t long_length(const Node& node) {
  const std::size_t length = node.visit(Overloaded{
      [](const Text& text) { return text.utf8.size(); },
      [](const Bytes& bytes) { return bytes.data.size(); },
      [](const BigInt& integer) { return integer.bytes.size(); },
      [](const auto&) { return std::size_t{0}; },
  });
  return length < kShortString ? 0 : length;
}

std::uint64_t saturating_product(std::uint64_t a, std::uint64_t b) {
  std::uint64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

}  // namespace tensorkeep
