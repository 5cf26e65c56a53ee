#pragma once

#include <string>

#include "tensorkeep/value.hpp"
#include "value/walk.hpp"

namespace tensorkeep {

/// Whether people think of the value as one thing, with no tensor inside: a number, a path, a
/// list of numbers, an array.
bool is_leaf(const Node& node);

/// is_leaf(), for a walk that may meet one long list any number of times.
class LeafCache {
 public:
  bool is_leaf(const Node& node);

 private:
  NodeSet known_;
  NodeSet leaves_;
};

/// The value in a few words, safe for a terminal.
std::string describe(const Node& node);

/// "float32 [2, 3]".
std::string dtype_and_shape(const Tensor& tensor);

}  // namespace tensorkeep
