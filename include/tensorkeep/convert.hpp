#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/file.hpp"
#include "tensorkeep/select.hpp"

// What `tensorkeep convert` and `average` do. docs/inspecting.md has the details.
namespace tensorkeep {

/// The steps of a conversion, in the order in which they are taken.
struct Conversion {
  std::optional<std::string> key{};  ///< The dotted path of the part to keep.
  bool weights = false;              ///< Keep just the state dict.
  Selection selection{};
  std::string strip_prefix{};    ///< To remove from the keys that have it.
  std::optional<DType> dtype{};  ///< For floats. It must be castable.
  bool allow_overflow = false;   ///< Cast a value that is too large as torch does.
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
  std::vector<std::string> files{};    ///< The locations of those that were written.
  std::vector<std::string> skipped{};  ///< The paths that the selection left out.
  std::vector<std::string> lost{};     ///< Those that a salvage did.
};

/// Changes the graph, and reads no tensor data. Throws FormatError if a step does not apply.
/// Reading a tensor later throws MismatchError if the cast overflows.
ConversionReport convert(Graph& graph, const Conversion& conversion);

/// Applies a selection to two dicts that are to be compared. A rule need only apply to one of them.
void select_in_both(Graph& first, Graph& second, const Selection& selection);

/// Opens `from`, converts it, and saves it with its metadata, in bounded memory. `to` is a file, or
/// a folder if it is one, has no name, or is to get shards and has no suffix. From a model's
/// folder to another, its configuration and tokenizer go along.
ConversionReport convert(const Address& from, const Address& to, const Conversion& conversion,
                         const Output& output = {}, const ReadOptions& reading = {});

/// A state dict whose floats are the means of those in several, which must have the same keys and
/// shapes, or it throws MismatchError. Anything else, such as a counter, is the last one's. The
/// sums are doubles, taken as the result is read. Of `conversion`, the dtype alone applies here.
Graph average(const std::vector<std::pair<std::string, const Graph*>>& labelled_state_dicts,
              const Conversion& conversion = {});

/// Takes the weights of each input, selects from them, and saves their average, in bounded memory.
ConversionReport average(const std::vector<Address>& inputs, const Address& to,
                         const Conversion& conversion = {}, const Output& output = {},
                         const ReadOptions& reading = {});

}  // namespace tensorkeep
