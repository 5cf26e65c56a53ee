#include "tensorkeep/build.hpp"

#include <stdexcept>

#include <fmt/format.h>

#include "model/checkpoint.hpp"
#include "model/describe.hpp"
#include "tensorkeep/error.hpp"

namespace tensorkeep {

Tensor make_tensor(DType dtype, Shape shape, StoragePtr storage) {
  Tensor tensor{.dtype = dtype, .shape = std::move(shape)};
  tensor.strides = contiguous_strides(tensor.shape);
  check_bounds(tensor);
  tensor.storage = std::move(storage);
  if (tensor.nbytes() != tensor.storage->size()) {
    throw MismatchError(fmt::format("a tensor of {} takes {} bytes, not {}",
                                    dtype_and_shape(tensor), tensor.nbytes(),
                                    tensor.storage->size()));
  }
  return tensor;
}

Node* add_dict(Graph& graph, const std::vector<std::pair<std::string, Node*>>& entries) {
  Dict dict;
  for (const auto& [key, value] : entries) dict.pairs.emplace_back(graph.text(key), value);
  return graph.add(std::move(dict));
}

// docs/files.md specifies the layout.
Node* add_checkpoint(Graph& graph, const CheckpointParts& parts) {
  const auto number = [&](const auto& value) { return value ? graph.add(*value) : nullptr; };
  std::vector<std::pair<std::string, Node*>> fields{{"module_state_dict", parts.module},
                                                    {"optimizer_state_dict", parts.optimizer},
                                                    {"scheduler_state_dict", parts.scheduler},
                                                    {"epoch", number(parts.epoch)},
                                                    {"step", number(parts.step)},
                                                    {"loss", number(parts.loss)},
                                                    {"extra", parts.extra}};
  std::erase_if(fields, [](const auto& field) { return !field.second; });
  List names;
  for (const auto& field : fields) names.items.push_back(graph.text(field.first));

  Node* root = add_dict(graph, fields);
  Dict& flat = *root->as<Dict>();
  if (parts.hyperparameters && !parts.hyperparameters->is<Dict>())
    throw std::invalid_argument("hyperparameters must be a Dict");
  for (const auto& [key, value] :
       parts.hyperparameters ? parts.hyperparameters->as<Dict>()->pairs : Pairs{}) {
    const std::string name = key->is<Text>() ? key->as<Text>()->utf8 : "";
    const bool is_reserved = name == kCheckpointKey || name == "module_state_dict" ||
                             name == "optimizer_state_dict" || name == "scheduler_state_dict";
    if (!is_reserved && !flat.find(name)) flat.pairs.emplace_back(key, value);
  }
  Node* none = graph.add(None{});
  flat.pairs.emplace_back(
      graph.text(kCheckpointKey),
      add_dict(graph, {{"version", graph.add(std::int64_t{1})},
                       {"fields", graph.add(std::move(names))},
                       {"hyperparameters", parts.hyperparameters ? parts.hyperparameters : none},
                       {"hyperparameters_type", none},
                       {"module_type", none},
                       {"rng", none}}));
  return root;
}

}  // namespace tensorkeep
