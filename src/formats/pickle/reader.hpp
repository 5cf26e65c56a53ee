#pragma once

#include <functional>

#include "formats/pickle/long_strings.hpp"
#include "io/cursor.hpp"
#include "tensorkeep/value.hpp"
#include "value/budget.hpp"

namespace tensorkeep {

struct PickleHooks {
  /// Gives the value behind a persistent id. Without it, one is an error.
  std::function<Node*(Node& id)> persistent_load{};
  /// May replace an Object by what it stands for. Called when one is made, and when it gets state.
  std::function<void(Node&)> simplify{};
  /// Applies state to a Tensor that `simplify` made. Returns whether it was of a known form.
  std::function<bool(Tensor&, const Node& state)> set_tensor_state{};
  /// Of the pickle that this one is inside. Without it, this one has a budget of its own.
  Budget* budget = nullptr;
  /// Holds long byte strings. The caller must fill those that are left when the pickle has been
  /// read.
  LongStrings* long_strings = nullptr;
};

/// Parses one pickle, of protocol 0 to 5, into `graph` and returns its value. Nothing is called
/// or imported. Python's own types come out the same whichever protocol spelled them.
Node* read_pickle(Cursor& input, Graph& graph, const PickleHooks& hooks = {});

}  // namespace tensorkeep
