#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "io/source.hpp"
#include "tensorkeep/tensor.hpp"

// The .metadata of a torch.distributed.checkpoint folder, which says what is where. Ours is JSON,
// specified in docs/formats/distributed.md. The stock writer's is a pickle, which is parsed as
// data.

namespace tensorkeep::dcp {

constexpr const char* kCatalogName = ".metadata";

/// A box of a tensor, or all of any other value.
struct Chunk {
  std::size_t file = 0;  ///< Into Catalog::files.
  Shape offsets{};
  Shape sizes{};
  /// Where the stock writer put the torch file that holds it.
  std::uint64_t begin = 0;
  std::uint64_t length = 0;
};

/// A dict's key or a list's index.
using PathStep = std::variant<std::int64_t, std::string>;

/// One entry of the flattened state dict.
struct Item {
  std::string key{};
  std::vector<PathStep> path{};  ///< Its place in the state dict before that was flattened.
  std::optional<DType> dtype{};  ///< None for a value that was saved as bytes, in one chunk.
  Shape shape{};
  std::vector<Chunk> chunks{};
};

struct Catalog {
  std::vector<std::string> files{};
  std::vector<Item> items{};
  bool is_stock = false;
  std::uint32_t checksum = 0;  ///< Of the bytes that it was read from.
  std::uint64_t size = 0;      ///< Of those bytes.
};

/// Reads either kind. In the result, keys are distinct, files are plain names, and each tensor's
/// chunks cover it exactly once, none of them empty.
Catalog read_catalog(const Source& source, bool verify);

/// Our kind. Throws unless read_catalog() would accept it.
std::string write_catalog(Catalog catalog);

/// The stock kind, of which only the form is checked.
Catalog parse_stock_catalog(const Source& source);

}  // namespace tensorkeep::dcp
