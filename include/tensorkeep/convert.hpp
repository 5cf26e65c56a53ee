#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/file.hpp"

// What `tensorkeep convert` does. docs/command.md has the details.
namespace tensorkeep {

/// The steps of a conversion, in the order in which they are taken.
struct Conversion {
  std::optional<std::string> key{};  ///< The dotted path of the part to keep.
  bool weights = false;              ///< Keep just the state dict.
  std::string strip_prefix{};        ///< To remove from the keys that have it.
  std::optional<DType> dtype{};      ///< For floats. It must be castable.
  bool allow_overflow = false;       ///< Cast a value that is too large as torch does.
};

/// How the result is written.
struct Output {
  std::optional<Format>
      format{};  ///< By default the name's suffix picks it, and a folder gets safetensors.
  std::uint64_t max_shard_size = 0;  ///< In bytes, or 0 for one file.
};

struct ConversionReport {
  /// The floats that were not cast, because they are quantized codes or their scales.
  std::vector<std::string> kept_exact{};
  std::vector<std::string> files{};  ///< The locations of those that were written.
};

/// Changes the graph, and reads no tensor data. Throws FormatError if a step does not apply.
/// Reading a tensor later throws MismatchError if the cast overflows.
ConversionReport convert(Graph& graph, const Conversion& conversion);

/// Opens `from`, converts it, and saves it with its metadata, in bounded memory. `to` is a file, or
/// a folder if it is one, has no name, or is to get shards and has no suffix.
ConversionReport convert(const Address& from, const Address& to, const Conversion& conversion,
                         const Output& output = {});

}  // namespace tensorkeep
