#pragma once

#include "tensorkeep/value.hpp"

namespace tensorkeep {

/// Everything in a graph that a trust policy has to rule on.
struct Audit {
  /// Every Object, also those that the pickle made and dropped, and every Tensor that has a
  /// subclass or attributes.
  Items instances;
  /// The Names that occur as values, rather than as the class or function of an instance.
  Items references;
  /// The instances that would be hashed, as part of a dict key or set member.
  Items hashed;
};

/// Throws FormatError if building it would be past a limit.
Audit audit(Graph& graph);

}  // namespace tensorkeep
