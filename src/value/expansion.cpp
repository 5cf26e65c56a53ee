#include "value/expansion.hpp"

#include <fmt/format.h>

#include "base/limits.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep {

void check_expansion(const std::vector<StorageUse>& uses) {
  // In floating point, where sums cannot overflow.
  double stored = 0;
  double described = 0;
  for (const StorageUse& use : uses) {
    stored += static_cast<double>(use.storage->size());
    for (const Node* node : use.tensors)
      described += static_cast<double>(node->as<Tensor>()->nbytes());
  }
  if (described <= limits::kExpansion * stored + limits::kExpansionSlack) return;
  throw FormatError(
      fmt::format("its tensors repeat {} of data to make {:.3g} bytes, which is past the limit of "
                  "{} times and {}",
                  human_bytes(static_cast<std::uint64_t>(stored)), described, limits::kExpansion,
                  human_bytes(limits::kExpansionSlack)));
}

}  // namespace tensorkeep
