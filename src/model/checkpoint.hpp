#pragma once

#include <string_view>

#include "tensorkeep/value.hpp"

// The parts of training state that need care. docs/files.md specifies a Checkpoint.
namespace tensorkeep {

/// The key under which a Checkpoint keeps what is not a state dict.
constexpr std::string_view kCheckpointKey = "__tensorkeep__";

/// The key under which it keeps the module's.
constexpr std::string_view kModuleStateKey = "module_state_dict";

/// The module's state dict if the node is a Checkpoint that has one, else null.
Node* checkpoint_weights(const Node& node);

/// The step counters of those `candidates` that are an optimizer's state dict.
Items step_counters(const Items& candidates);

/// What torch needs on the CPU, wherever the rest goes, of every Checkpoint in the graph.
Items cpu_state(const Graph& graph);

}  // namespace tensorkeep
