#include "model/audit.hpp"

#include <set>

#include "value/build_cost.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

class Auditor {
 public:
  Audit run(Graph& graph) {
    Items roots{graph.root()};
    for (Node& node : graph.nodes()) {
      if (node.is<Object>()) roots.push_back(&node);
    }
    const Items reached = reachable_but_scalars(roots);
    check_build_cost(roots, reached);
    note_reference(*graph.root());
    for (Node* node : reached) {
      note_edges(*node);
      note_keys(*node);
      note_data(*node);
    }
    for (Node* node : reachable_but_scalars(data_)) {
      if (node->is<Object>() || node->is<Name>() || node->is<Tensor>())
        result_.used_as_data.push_back(node);
    }
    return std::move(result_);
  }

 private:
  void note_reference(Node& node) {
    if (node.is<Name>() && referenced_.insert(node)) result_.references.push_back(&node);
  }

  void note_edges(Node& node) {
    Node* const* type = nullptr;
    if (const auto* object = node.as<Object>()) {
      type = &object->callee;
      result_.instances.push_back(&node);
    } else if (const auto* tensor = node.as<Tensor>();
               tensor && (tensor->type || tensor->attributes)) {
      type = &tensor->type;
      result_.instances.push_back(&node);
    }
    for_each_edge(node, [&](Node*& edge) {
      if (&edge != type) note_reference(*edge);
    });
  }

  void note_data(const Node& node) {
    if (const auto* tensor = node.as<Tensor>()) {
      for (const auto& [name, part] : tensor->parts) data_.push_back(part);
    } else if (const auto* dict = node.as<Dict>(); dict && dict->attributes) {
      if (Node* versions = dict->attributes->as<Dict>()->find("_metadata"))
        data_.push_back(versions);
    }
  }

  void note_keys(const Node& node) {
    if (const auto* set = node.as<Set>()) {
      for (Node* member : set->items) note_key(*member);
    }
    const auto* dict = node.as<Dict>();
    const auto* object = node.as<Object>();
    if (!dict && !object) return;
    for (const auto& pair : dict ? dict->pairs : object->pairs) note_key(*pair.first);
  }

  void note_key(Node& key) {
    if (is_scalar(key)) return;
    for (Items pending{&key}; !pending.empty();) {
      Node* node = pending.back();
      pending.pop_back();
      if (!in_keys_.insert(*node)) continue;
      const auto* object = node->as<Object>();
      if (object || node->is<Tensor>() || node->is<Name>()) result_.hashed.push_back(node);
      if (object) pending.push_back(object->args);
      if (node->is<Tuple>() || node->is<Set>()) {
        for_each_edge(*node, [&](Node* member) { pending.push_back(member); });
      }
    }
  }

  Audit result_;
  Items data_;
  NodeSet referenced_;
  NodeSet in_keys_;
};

}  // namespace

Audit audit(Graph& graph) { return Auditor().run(graph); }

std::vector<std::string> names_under(Node& root) {
  std::set<std::string> names;
  for (const Node* node : reachable_but_scalars({&root})) {
    if (const auto* name = node->as<Name>()) names.insert(name->dotted());
  }
  return {names.begin(), names.end()};
}

}  // namespace tensorkeep
