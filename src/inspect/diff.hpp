#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/value.hpp"

namespace tensorkeep {

/// How far a tensor's values have moved.
struct Distance {
  std::uint64_t elements = 0;
  std::uint64_t changed = 0;
  double max_absolute = 0;  ///< NaN if a value became NaN, or stopped being one.
  double relative = 0;      ///< The norm of the change over the norm of the first tensor.
};

struct Difference {
  enum class Kind : std::uint8_t { Added, Removed, Reshaped, Changed };

  Kind kind;
  std::string path;    ///< Not escaped.
  std::string before;  ///< A description that is safe to print, or empty.
  std::string after;
  std::optional<Distance> distance{};
};

std::string_view name_of(Difference::Kind kind);

/// What differs between two values, paired by dotted path, in bounded memory. Devices, strides,
/// sharing, the order of keys, the kinds of containers and how a pickle spells a value do not
/// count.
std::vector<Difference> diff(Node& before, Node& after);

}  // namespace tensorkeep
