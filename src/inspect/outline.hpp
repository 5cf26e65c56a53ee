#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "tensorkeep/value.hpp"

// A value as a tree of named places, each with the bytes that it accounts for.
namespace tensorkeep {

struct Place {
  std::string label{};  ///< Not escaped.
  /// Null for a group of keys that start alike, as "layers" is in "layers.0.weight".
  const Node* node = nullptr;
  std::string same_as{};  ///< The quoted path where a shared value was first seen, or empty.
  bool is_leaf = false;
  bool has_tensors = false;
  bool is_detail = false;   ///< Bookkeeping, private flags, or a module's small settings.
  std::uint64_t bytes = 0;  ///< With its children's. What is shared counts where it is first seen.
  std::uint64_t unused_bytes = 0;  ///< Of those, the parts of storages that no tensor views.
  std::vector<Place> children{};
};

struct DTypeTotal {
  std::uint64_t tensors = 0;
  std::uint64_t elements = 0;
  std::uint64_t bytes = 0;
};

struct Outline {
  Place root{};
  std::map<DType, DTypeTotal> totals{};  ///< Tied tensors count once.
  std::uint64_t tensor_bytes = 0;
  std::uint64_t other_bytes = 0;  ///< An estimate of all that is not a storage.
  std::set<std::string> names{};  ///< Of classes and functions.
};

Outline outline_of(Node& root);

/// One of the places that together make up a value.
struct Share {
  std::string path;
  const Place* place;
  std::uint64_t bytes;
  std::uint64_t unused_bytes;
  bool is_rest;  ///< The place without those of its children that have shares of their own.
};

/// Divides the bytes among at most 50 or so places, largest first.
std::vector<Share> largest_places(const Outline& outline);

}  // namespace tensorkeep
