#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "tensorkeep/value.hpp"

// The layout of Python's tk.Checkpoint, which docs/formats/checkpoint.md specifies. Nodes that are
// passed in must belong to the same graph.
namespace tensorkeep {

/// The keys of its state dicts, which no hyperparameter may take.
inline constexpr std::array<std::string_view, 3> kCheckpointStates{
    "module_state_dict", "optimizer_state_dict", "scheduler_state_dict"};
/// The key of the states of any other objects, by name.
inline constexpr std::string_view kOtherStatesKey = "state";
/// The key of its own record.
inline constexpr std::string_view kCheckpointKey = "__tensorkeep__";

/// All that a Checkpoint holds. A node is null if it is absent.
struct CheckpointContent {
  Pairs fields{};  ///< The state dicts, "epoch", "step", "loss", "extra" and whatever a tool has
                   ///< added.
  std::optional<Pairs> hyperparameters{};
  Node* hyperparameters_type = nullptr;  ///< The Text of a dotted name. So too the next.
  Node* module_type = nullptr;
  Node* random_states = nullptr;
  Node* notes = nullptr;  ///< A Dict of what a restore checks, such as the kinds of optimizers.
};

/// The dict that stands for it in a file.
Dict lay_out_checkpoint(Graph& graph, const CheckpointContent& content);

/// The reverse, or none if the node is no Checkpoint. Throws FormatError if it is of a newer
/// version.
std::optional<CheckpointContent> read_checkpoint(const Node& node);

/// A plain dict of state dicts and hyperparameters, as flytekit writes it, taken as a Checkpoint.
CheckpointContent adopt_as_checkpoint(const Dict& dict);

/// The usual content, by name. Any of it may be absent.
struct CheckpointParts {
  Node* module = nullptr;  ///< A state dict. So too the next two.
  Node* optimizer = nullptr;
  Node* scheduler = nullptr;
  Node* hyperparameters = nullptr;  ///< A Dict.
  std::optional<std::int64_t> epoch{};
  std::optional<std::int64_t> step{};
  std::optional<double> loss{};
  Node* extra = nullptr;
};

/// A value that tk.load gives as a Checkpoint, and torch.load as a dict.
Node* add_checkpoint(Graph& graph, const CheckpointParts& parts);

}  // namespace tensorkeep
