#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/tensor.hpp"

// Pairs the keys of a saved state dict with those of a module.
namespace tensorkeep {

struct WeightKey {
  std::string name;
  std::optional<Shape> shape{};  ///< None if any will do, as for extra state or a lazy parameter.
  std::size_t tie = 0;           ///< Keys of a module with the same non-zero tie are one tensor.
};

struct WeightMatch {
  /// For each saved key, its name in the module: its own, with wrappers added or removed.
  std::vector<std::string> names;
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
  std::vector<std::string> misshapen;
  /// All three lists and the likely rename, for an error. Empty if everything fits.
  std::string report;
};

/// Sees through "module." and "_orig_mod." on either side. A tied tensor needs only one of its
/// keys.
WeightMatch match_weights(const std::vector<WeightKey>& saved,
                          const std::vector<WeightKey>& module);

/// A saved tensor, and the one of a module that it is about to be copied into.
struct Assignment {
  std::string name;
  Node* saved;
  std::optional<DType> dtype{};  ///< Of the module's tensor, or none if the module has no such key.
  std::size_t tie = 0;           ///< As in WeightKey.
  bool verify = false;           ///< Whether to check its checksums, even if nothing else reads it.
};

/// Throws MismatchError if the copies would change what was saved: tied keys hold different values,
/// a value is too large for its dtype, or quantized codes would become floats without their scales.
/// It reads only the data that it needs for that, or is asked to verify.
void check_assignments(const std::vector<Assignment>& assignments);

}  // namespace tensorkeep
