#pragma once

#include <string_view>

#include "tensorkeep/checkpoint.hpp"

// The parts of training state that need care.
namespace tensorkeep {

constexpr std::string_view kModuleStateKey = kCheckpointStates[0];
constexpr std::string_view kOptimizerStateKey = kCheckpointStates[1];
/// In a Checkpoint's own record.
constexpr std::string_view kRandomStatesKey = "rng";

/// That record if the node has one, else null.
const Dict* checkpoint_record(const Node& node);

/// The module's state dict if the node is a Checkpoint that has one, else null.
Node* checkpoint_weights(const Node& node);

/// The step counters of those `candidates` that are an optimizer's state dict.
Items step_counters(const Items& candidates);

/// What torch needs on the CPU, wherever the rest goes, of every Checkpoint in the graph.
Items cpu_state(const Graph& graph);

}  // namespace tensorkeep
