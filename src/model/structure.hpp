#pragma once

#include <optional>

#include "tensorkeep/value.hpp"

// A module kept apart from its weights, so that a flat state dict beside it is their only copy.
namespace tensorkeep {

/// Takes the data out of each tensor under `module` that is also in `weights`, a state dict of the
/// same graph. Returns a list of those holes, each a (key, tensor) tuple.
Node* hollow_out(Graph& graph, Node& module, const Dict& weights);

/// Points each hole at its tensor in `weights`, which may be of another graph. Throws CorruptError
/// if one is missing or has another shape.
void fill_holes(const Items& holes, const Dict& weights);

/// A copy in which each class that cloudpickle or dill stored as code is a Name, as pickle would
/// store it. None if there are no such classes.
std::optional<Graph> with_classes_by_name(Graph& graph);

}  // namespace tensorkeep
