#pragma once

#include <exception>
#include <string>
#include <vector>

#include "value/budget.hpp"
#include "value/paths.hpp"

// Sorts every tensor and NumPy array of a value into sets of weights, or recognises it as something
// else. docs/saving.md has the rules.
namespace tensorkeep {

struct WeightSet {
  enum class Kind : std::uint8_t {
    Module,
    StateDict,  ///< A dict of weights alone.
    Loose,      ///< The weights in a dict that holds other things too.
    Unnamed,    ///< The weights in a list, or among the attributes of an object.
  };

  Kind kind;
  std::string path;
  Node* node;
  std::vector<NamedNode> weights{};  ///< By their names within the set.
  /// Whether it lies in an object whose class may call these weights by other names.
  bool is_in_object = false;
  /// Why a module's weights cannot be listed, or null.
  std::exception_ptr refusal{};
};

/// A tensor, an array of numbers, or a lazy module's stand-in for a tensor.
bool is_weight(const Node& node);

/// The sets at and under `start`, in the order of the file. If `start` is a set, that comes first.
std::vector<WeightSet> find_weight_sets(const NamedNode& start, Budget& budget);

}  // namespace tensorkeep
