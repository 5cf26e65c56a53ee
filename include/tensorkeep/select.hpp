#pragma once

#include <map>
#include <string>
#include <vector>

namespace tensorkeep {

/// Which weights to take, and under what names.
///
/// A pattern is a glob such as "layers.*.bias", whose * also matches dots, or the name of a weight
/// or a submodule. It may match a weight's name before or after the renaming. One that matches
/// nothing is a FormatError, and so is a `rename` that changes nothing, since either is probably a
/// slip.
struct Selection {
  std::vector<std::string> include{};  ///< If there are any, nothing else is taken.
  std::vector<std::string> exclude{};
  /// From the start of a name to what replaces it. The longest that fits is used.
  std::map<std::string, std::string> rename{};

  bool is_empty() const { return include.empty() && exclude.empty() && rename.empty(); }
};

}  // namespace tensorkeep
