#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/value.hpp"

namespace tensorkeep {

/// The steps of a conversion, in the order in which they are taken.
struct Conversion {
  std::optional<std::string> key{};  ///< The dotted path of the part to keep.
  bool weights = false;              ///< Keep just the state dict.
  std::string strip_prefix{};        ///< To remove from the keys that have it.
  std::optional<DType> dtype{};      ///< For floats. It must be castable.
  bool allow_overflow = false;       ///< Cast a value that is too large as torch does.
};

struct ConversionReport {
  /// The floats that were not cast, because they are quantized codes or their scales.
  std::vector<std::string> kept_exact{};
};

/// Changes the graph, and reads no tensor data. Throws FormatError if a step does not apply.
/// Reading a tensor later throws MismatchError if the cast overflows.
ConversionReport convert(Graph& graph, const Conversion& conversion);

/// Whether the value has no tensors, but a state dict of NumPy arrays.
bool has_arrays_for_weights(Node& root);

}  // namespace tensorkeep
