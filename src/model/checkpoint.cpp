#include "model/checkpoint.hpp"

#include "value/walk.hpp"

namespace tensorkeep {
namespace {

/// Looks in each dict once, however often it is shared.
class Finder {
 public:
  Node* operator()(const Node* node, std::string_view key) {
    return node && node->is<Dict>() && seen_.insert(*node) ? node->as<Dict>()->find(key) : nullptr;
  }

 private:
  NodeSet seen_;
};

}  // namespace

const Dict* checkpoint_record(const Node& node) {
  const auto* dict = node.as<Dict>();
  const Node* record = dict && !dict->ordered ? dict->find(kCheckpointKey) : nullptr;
  return record ? record->as<Dict>() : nullptr;
}

Node* checkpoint_weights(const Node& node) {
  const auto* dict = node.as<Dict>();
  Node* weights = dict && dict->find(kCheckpointKey) ? dict->find(kModuleStateKey) : nullptr;
  return weights && weights->is<Dict>() ? weights : nullptr;
}

Items step_counters(const Items& candidates) {
  Finder groups_in;
  Finder step_in;
  NodeSet states;
  Items steps;
  for (const Node* node : candidates) {
    const Node* state = groups_in(node, "param_groups") ? node->as<Dict>()->find("state") : nullptr;
    if (!state || !state->is<Dict>() || !states.insert(*state)) continue;
    for (const auto& pair : state->as<Dict>()->pairs) {
      if (Node* step = step_in(pair.second, "step")) steps.push_back(step);
    }
  }
  return steps;
}

Items cpu_state(const Graph& graph) {
  Finder rng_in;
  Items found;
  Items optimizers;
  Items others;
  for (const Node& node : graph.nodes()) {
    const Node* notes = node.is<Dict>() ? node.as<Dict>()->find(kCheckpointKey) : nullptr;
    if (!notes) continue;
    if (Node* rng = rng_in(notes, kRandomStatesKey)) found.push_back(rng);
    optimizers.push_back(node.as<Dict>()->find(kOptimizerStateKey));
    if (Node* states = node.as<Dict>()->find(kOtherStatesKey)) others.push_back(states);
  }
  // Among the other states, bytes are those of random generators.
  for (Node* node : reachable(others)) {
    if (node->is<Tensor>() && node->as<Tensor>()->dtype == DType::UInt8) found.push_back(node);
    optimizers.push_back(node);
  }
  for (Node* step : step_counters(optimizers)) found.push_back(step);
  return found;
}

}  // namespace tensorkeep
