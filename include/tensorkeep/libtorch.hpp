#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include <torch/nn/module.h>

#include "tensorkeep/libtorch/optimizers.hpp"
#include "tensorkeep/libtorch/tensors.hpp"
#include "tensorkeep/tensorkeep.hpp"

// State dicts and checkpoints for libtorch, with Python's names and layout. It is header-only, so
// the library itself does not depend on libtorch. A module or optimizer must not be in use on
// another thread while it is saved or loaded.
namespace tensorkeep::libtorch {

struct LoadOptions {
  std::optional<std::string> key{};  ///< Which weights, if the file has several sets.
  bool strict = true;                ///< Whether missing and unexpected keys are errors.
};

struct Progress {
  std::optional<std::int64_t> epoch{};
  std::optional<std::int64_t> step{};
};

namespace detail {

using NamedTensors = std::vector<std::pair<std::string, torch::Tensor>>;

// In Python's order, which has each module's buffers after its own parameters.
inline void list_weights(const torch::nn::Module& module, const std::string& prefix,
                         NamedTensors& out) {
  for (const auto& table : {module.named_parameters(false), module.named_buffers(false)}) {
    for (const auto& entry : table) {
      if (entry.value().defined()) out.emplace_back(prefix + entry.key(), entry.value());
    }
  }
  for (const auto& child : module.named_children())
    list_weights(*child.value(), prefix + child.key() + ".", out);
}

inline Node* add_weights(Borrower& borrower, Graph& graph, const torch::nn::Module& module) {
  NamedTensors weights;
  list_weights(module, "", weights);
  Dict dict{.ordered = true};
  for (const auto& [name, tensor] : weights)
    dict.pairs.emplace_back(graph.text(name), graph.add(borrower.view(tensor)));
  return graph.add(std::move(dict));
}

inline ModuleWeight describe_weight(const std::string& name, const torch::Tensor& tensor) {
  return {.name = name,
          .shape = tensor.sizes().vec(),
          .tie = reinterpret_cast<std::size_t>(tensor.unsafeGetTensorImpl()),
          .dtype = dtype_for(tensor.scalar_type()),
          .is_plain = tensor.is_cpu() && tensor.is_contiguous()};
}

inline void fill(const FillPlan& plan, const std::vector<SavedWeight>& saved,
                 const NamedTensors& own) {
  const auto source_of = [&](const FillPlan::Step& step) {
    return saved[step.source].tensor->as<Tensor>();
  };
  for (const FillPlan::Step& step : plan.steps()) {
    scalar_type_of(source_of(step)->dtype);          // It throws if libtorch lacks it,
    cast(*source_of(step), source_of(step)->dtype);  // and this if it is sparse or has no data.
  }
  std::vector<ReadRequest> requests;
  const torch::NoGradGuard no_grad;
  for (const FillPlan::Step& step : plan.steps()) {
    if (step.is_repeat) continue;
    const Tensor* source = source_of(step);
    const torch::Tensor& target = own[step.target].second;
    if (step.is_direct && target.scalar_type() == scalar_type_of(source->dtype)) {
      requests.push_back({source, static_cast<std::byte*>(target.data_ptr())});
      if (!target.is_inference()) target.unsafeGetTensorImpl()->bump_version();
    } else {
      target.copy_(to_torch(*source).reshape(target.sizes()));
    }
  }
  read_all(requests);
}

}  // namespace detail

inline void save(const torch::Tensor& tensor, const std::filesystem::path& path) {
  Graph graph;
  graph.set_root(graph.add(Borrower().view(tensor)));
  tensorkeep::save(graph, path);
}

/// The tensor that a file is, or that it has at a dotted path. It comes back on the CPU.
inline torch::Tensor load(const std::filesystem::path& path, std::string_view key = "") {
  return to_torch(tensor_at(open(path).root(), key));
}

/// For tensorkeep::save or a Store. It shares the module's memory, and keeps that alive.
inline Graph state_dict(const torch::nn::Module& module) {
  Graph graph;
  Borrower borrower;
  graph.set_root(detail::add_weights(borrower, graph, module));
  return graph;
}

/// Fills the module from a state dict, checkpoint or whole module. Names, shapes, ties, ranges and
/// checksums are checked before it changes. MismatchError lists all that does not fit, as in
/// Python.
inline WeightMatch load_state_dict(torch::nn::Module& module, const File& file,
                                   const LoadOptions& options = {}) {
  const Graph weights = find_weights(file.root(), options.key);
  const std::vector<SavedWeight> saved = saved_weights(*weights.root()->as<Dict>());
  detail::NamedTensors own;
  detail::list_weights(module, "", own);
  std::vector<ModuleWeight> targets;
  for (const auto& [name, tensor] : own) targets.push_back(detail::describe_weight(name, tensor));

  const FillPlan plan(saved, std::move(targets), {.strict = options.strict});
  if (plan.fit() != FillPlan::Fit::Fits) throw plan.mismatch();
  plan.check(FillPlan::Verify::All);
  detail::fill(plan, saved, own);
  return plan.match();
}

inline WeightMatch load_state_dict(torch::nn::Module& module, const std::filesystem::path& path,
                                   const LoadOptions& options = {}) {
  return load_state_dict(module, open(path), options);
}

/// A Checkpoint of a module and its SGD, Adam or AdamW, which shares their memory.
inline Graph checkpoint(const torch::nn::Module& module, const torch::optim::Optimizer& optimizer,
                        const Progress& progress = {}) {
  Graph graph;
  Borrower borrower;
  graph.set_root(add_checkpoint(graph, {.module = detail::add_weights(borrower, graph, module),
                                        .optimizer = add_optimizer_state(graph, optimizer),
                                        .epoch = progress.epoch,
                                        .step = progress.step}));
  return graph;
}

/// Restores both from a tk.Checkpoint, or from any dict that holds their state dicts. If either
/// does not fit, it throws MismatchError and changes neither.
inline Progress restore(torch::nn::Module& module, torch::optim::Optimizer& optimizer,
                        const File& file) {
  const Node* saved = nullptr;
  for (const Child& child : children_of(file.root())) {
    if (!follow_path(*child.node, "param_groups")) continue;
    if (saved) throw MismatchError("the file holds the state of several optimizers");
    saved = child.node;
  }
  if (!saved) throw MismatchError("the file holds no optimizer state");
  OptimizerState state(optimizer, *saved);
  load_state_dict(module, file);
  std::move(state).apply();
  const auto number = [&](std::string_view key) -> std::optional<std::int64_t> {
    const Node* node = follow_path(file.root(), key);
    return node && node->is<std::int64_t>() ? std::optional(*node->as<std::int64_t>())
                                            : std::nullopt;
  };
  return {number("epoch"), number("step")};
}

}  // namespace tensorkeep::libtorch
