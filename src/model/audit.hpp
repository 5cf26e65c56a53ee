#pragma once

#include <string>
#include <vector>

#include "tensorkeep/value.hpp"

namespace tensorkeep {

/// Everything in a graph that a trust policy has to rule on.
struct Audit {
  /// Every Object, also those that the pickle made and dropped, and every Tensor that has a
  /// subclass or attributes.
  Items instances;
  /// The Names that occur as values, rather than as the class or function of an instance.
  Items references;
  /// The instances and Names that would be hashed, as part of a dict key or set member.
  Items hashed;
  /// The instances and Names that stand where torch takes data for granted: in a state dict's
  /// _metadata, or among the parts of a tensor.
  Items used_as_data;
};

/// The dotted name of every class, function and constant under `root`, once each.
std::vector<std::string> names_under(Node& root);

/// Throws FormatError if building it would be past a limit.
Audit audit(Graph& graph);

}  // namespace tensorkeep
