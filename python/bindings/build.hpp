#pragma once

#include <vector>

#include "value.hpp"
#include "value/compact.hpp"

namespace tensorkeep::python {

/// NumPy's arrays, filled, with their nodes.
using BuiltArrays = std::vector<std::pair<const Node*, nb::object>>;

/// Makes the Python value of a graph, bottom-up. `buffers` has a filled tensor for each of `uses`.
/// Built-in containers are made here. All else comes from `hooks`, a
/// tensorkeep._graph._build.Hooks, so nothing is looked up or called that the audit has not
/// approved.
nb::object build_python(const Value& root, const std::vector<StorageUse>& uses,
                        const nb::list& buffers, const BuiltArrays& arrays, nb::handle hooks);

/// What a Checkpoint in a file holds, once that has been built.
struct SavedCheckpoint {
  nb::dict fields;
  std::optional<nb::dict> hyperparameters;
  std::optional<nb::str> hyperparameters_type;
  std::optional<nb::str> module_type;
  nb::object random_states;
  nb::object notes;
  std::map<std::string, Value> state_nodes;  ///< Those of the state dicts, by their keys.
  std::optional<Value> random_states_node;
};

}  // namespace tensorkeep::python
