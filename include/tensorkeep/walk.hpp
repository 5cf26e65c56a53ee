#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/value.hpp"

// Finding things in a value, by dotted paths such as "model.layers.0.weight". Nothing here reads
// tensor data or changes the graph. Pointers and references live as long as the graph does.
namespace tensorkeep {

enum class Role : std::uint8_t {
  Member,     ///< Of a container, or a module's parameter, buffer or submodule.
  Attribute,  ///< Anything else that an object or tensor holds.
};

struct Child {
  std::string label;
  Node* node;
  Role role;
};

/// What `node` holds, by the names that its user knows. A module's parameters, buffers and
/// submodules come first, as if they were its direct members. Labels are not escaped, and
/// following them can lead round a cycle.
std::vector<Child> children_of(const Node& node);

struct NamedNode {
  std::string path;
  Node* node;
};

/// Every tensor under `root`, each path unique. A tied tensor appears under each of its names, and
/// a root that is a tensor under "".
std::vector<NamedNode> named_tensors(Node& root);

/// The value at a path, or null.
Node* follow_path(Node& root, std::string_view path);

/// The tensor at a path. Throws MismatchError if there is none.
const Tensor& tensor_at(Node& root, std::string_view path);

/// The state dict that `root` is or holds, as a Dict in a graph of its own that shares the
/// storages. For a module it is the parameters and persistent buffers, named as by state_dict().
///
/// Without `key`, every tensor and NumPy array under `root` is either in the result or recognisably
/// something else, such as an optimizer's state; otherwise it throws FormatError, which lists the
/// keys to choose from. `key` is the path of what to take, and several sets of weights under it are
/// joined by dotted names. It may also be a submodule's path in a flat state dict. Also throws
/// FormatError if only a module's code could list its weights.
Graph find_weights(Node& root, const std::optional<std::string>& key = std::nullopt);

}  // namespace tensorkeep
