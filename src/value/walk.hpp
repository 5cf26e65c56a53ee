#pragma once

#include <vector>

#include "base/scratch.hpp"
#include "tensorkeep/value.hpp"

// Traversals of every edge of a graph. None of them recurses.
namespace tensorkeep {

/// Calls `visit` with a reference to each pointer that leads out of `node`, in pickle's order.
template <class Visit>
void for_each_edge(Node& node, const Visit& visit) {
  const auto optional = [&](Node*& edge) {
    if (edge) visit(edge);
  };
  const auto items = [&](Items& edges) {
    for (Node*& edge : edges) visit(edge);
  };
  const auto pairs = [&](Pairs& edges) {
    for (auto& [key, value] : edges) {
      visit(key);
      visit(value);
    }
  };
  if (auto* tensor = node.as<Tensor>()) {
    for (auto& [name, part] : tensor->parts) visit(part);
    optional(tensor->type);
    optional(tensor->attributes);
  } else if (auto* list = node.as<List>()) {
    items(list->items);
  } else if (auto* tuple = node.as<Tuple>()) {
    items(tuple->items);
  } else if (auto* set = node.as<Set>()) {
    items(set->items);
  } else if (auto* dict = node.as<Dict>()) {
    pairs(dict->pairs);
    optional(dict->attributes);
  } else if (auto* object = node.as<Object>()) {
    optional(object->callee);
    optional(object->args);
    optional(object->kwargs);
    items(object->items);
    pairs(object->pairs);
    optional(object->state_setter);
    optional(object->state);
  }
}

/// Whether it is None, a number that fits a word, text or bytes.
inline bool is_scalar(const Node& node) {
  return node.is<Text>() || node.is<std::int64_t>() || node.is<None>() || node.is<bool>() ||
         node.is<double>() || node.is<Bytes>();
}

/// A set of the nodes of one graph.
class NodeSet {
 public:
  /// Returns whether the node is new to the set.
  bool insert(const Node& node) {
    if (contains(node)) return false;
    if (node.id() >= members_.size()) members_.resize(2 * std::size_t{node.id()} + 1);
    members_[node.id()] = true;
    return true;
  }
  bool contains(const Node& node) const {
    return node.id() < members_.size() && members_[node.id()];
  }

 private:
  std::vector<bool> members_;
};

/// Each node that `roots` reach, once, in the order in which a pickle would first mention it.
Items reachable(const Items& roots);

/// The same without the scalars below the roots, of which a value may have millions.
Items reachable_but_scalars(const Items& roots);

/// Copies a caller's value into `target`. Throws if it has no root, or a tensor outside its
/// storage.
Node& checked_copy(const Graph& graph, Graph& target);

/// Copies values from one graph into another, keeping what they share. Storages are not copied.
class Copier {
 public:
  explicit Copier(Graph& target) : target_(target) {}

  Node* copy(const Node& original);

 private:
  Graph& target_;
  ScratchMap<const Node*, Node*> copies_;
};

}  // namespace tensorkeep
