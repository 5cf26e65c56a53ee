#include "value/walk.hpp"

#include <algorithm>
#include <stdexcept>

namespace tensorkeep {

namespace {

template <class IsWanted>
Items reachable_if(const Items& roots, const IsWanted& is_wanted) {
  Items found;
  NodeSet seen;
  Items pending(roots.rbegin(), roots.rend());
  while (!pending.empty()) {
    Node* node = pending.back();
    pending.pop_back();
    if (!seen.insert(*node)) continue;
    found.push_back(node);
    const auto siblings = std::ssize(pending);
    for_each_edge(*node, [&](Node* child) {
      if (is_wanted(*child)) pending.push_back(child);
    });
    std::reverse(pending.begin() + siblings, pending.end());
  }
  return found;
}

}  // namespace

Items reachable(const Items& roots) {
  return reachable_if(roots, [](const Node&) { return true; });
}

Items reachable_but_scalars(const Items& roots) {
  return reachable_if(roots, [](const Node& node) { return !is_scalar(node); });
}

Node& checked_copy(const Graph& graph, Graph& target) {
  if (!graph.root()) throw std::invalid_argument("the graph has no root");
  Node& root = *Copier(target).copy(*graph.root());
  for (const Node& node : target.nodes()) {
    if (const auto* tensor = node.as<Tensor>()) check_bounds(*tensor);
  }
  return root;
}

Node* Copier::copy(const Node& original) {
  Items unfinished;  // Copies whose edges still lead into the other graph.
  const auto shallow_copy = [&](const Node& node) {
    Node*& known = copies_[&node];
    if (!known) {
      known = node.visit([&](const auto& content) { return target_.add(content); });
      unfinished.push_back(known);
    }
    return known;
  };
  Node* result = shallow_copy(original);
  while (!unfinished.empty()) {
    Node* node = unfinished.back();
    unfinished.pop_back();
    for_each_edge(*node, [&](Node*& edge) { edge = shallow_copy(*edge); });
  }
  return result;
}

}  // namespace tensorkeep
