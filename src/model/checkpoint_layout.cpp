#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>

#include <fmt/format.h>

#include "model/checkpoint.hpp"
#include "model/describe.hpp"
#include "tensorkeep/build.hpp"
#include "tensorkeep/error.hpp"

namespace tensorkeep {
namespace {

constexpr std::int64_t kVersion = 2;

/// Equal for keys that Python takes for equal. Any but a scalar is one node wherever it occurs.
std::string key_of(const Node& key) {
  if (const auto* text = key.as<Text>()) return fmt::format("s{}", text->utf8);
  const bool is_scalar =
      key.is<std::int64_t>() || key.is<double>() || key.is<bool>() || key.is<None>();
  return is_scalar ? fmt::format("n{}", describe(key)) : fmt::format("#{}", key.id());
}

std::string key_of(std::string_view name) { return fmt::format("s{}", name); }

/// The keys that are never a hyperparameter's.
std::set<std::string> reserved_keys() {
  std::set<std::string> keys{key_of(kCheckpointKey)};
  for (const std::string_view name : kCheckpointStates) keys.insert(key_of(name));
  return keys;
}

Node* text_or_null(Node* node) { return node && node->is<Text>() ? node : nullptr; }

// The top level is what other tools see and edit, so it has the last word.
void read_top_level(const Dict& dict, const Items& field_names, CheckpointContent& content) {
  std::set<std::string> reserved = reserved_keys();
  for (const Node* name : field_names) reserved.insert(key_of(*name));
  std::map<std::string, Node**> hyperparameters;
  if (content.hyperparameters) {
    for (auto& [key, value] : *content.hyperparameters) hyperparameters[key_of(*key)] = &value;
  }
  for (const auto& [key, value] : dict.pairs) {
    const std::string name = key_of(*key);
    if (hyperparameters.contains(name) && !reserved.contains(name)) {
      *hyperparameters[name] = value;
    } else if (name != key_of(kCheckpointKey)) {
      content.fields.emplace_back(key, value);
    }
  }
}

}  // namespace

Dict lay_out_checkpoint(Graph& graph, const CheckpointContent& content) {
  Dict flat{content.fields};
  List field_names;
  std::set<std::string> taken = reserved_keys();
  for (const auto& [key, value] : content.fields) {
    field_names.items.push_back(key);
    taken.insert(key_of(*key));
  }
  for (const auto& pair : content.hyperparameters.value_or(Pairs())) {
    if (!taken.contains(key_of(*pair.first))) flat.pairs.push_back(pair);
  }
  const auto or_none = [&](Node* node) { return node ? node : graph.add(None{}); };
  Node* hyperparameters =
      content.hyperparameters ? graph.add(Dict{*content.hyperparameters}) : nullptr;
  Node* record =
      add_dict(graph, {{"version", graph.add(content.notes ? kVersion : std::int64_t{1})},
                       {"fields", graph.add(std::move(field_names))},
                       {"hyperparameters", or_none(hyperparameters)},
                       {"hyperparameters_type", or_none(content.hyperparameters_type)},
                       {"module_type", or_none(content.module_type)},
                       {std::string(kRandomStatesKey), or_none(content.random_states)}});
  if (content.notes) record->as<Dict>()->pairs.emplace_back(graph.text("notes"), content.notes);
  flat.pairs.emplace_back(graph.text(kCheckpointKey), record);
  return flat;
}

std::optional<CheckpointContent> read_checkpoint(const Node& node) {
  const Dict* record = checkpoint_record(node);
  const Node* version = record ? record->find("version") : nullptr;
  if (!version || !version->is<std::int64_t>()) return std::nullopt;
  if (*version->as<std::int64_t>() < 1 || *version->as<std::int64_t>() > kVersion) {
    throw FormatError(
        fmt::format("it is a Checkpoint of version {}, and this tensorkeep reads up to {}",
                    *version->as<std::int64_t>(), kVersion),
        "Upgrade tensorkeep");
  }
  const Node* field_names = record->find("fields");
  const Node* values = record->find("hyperparameters");
  if (!field_names || !field_names->is<List>() ||
      (values && !values->is<None>() && !values->is<Dict>())) {
    throw CorruptError("the Checkpoint's own record is malformed");
  }
  CheckpointContent content{
      .hyperparameters_type = text_or_null(record->find("hyperparameters_type")),
      .module_type = text_or_null(record->find("module_type")),
      .random_states = record->find(kRandomStatesKey),
      .notes = record->find("notes")};
  if (values && values->is<Dict>()) content.hyperparameters = values->as<Dict>()->pairs;
  read_top_level(*node.as<Dict>(), field_names->as<List>()->items, content);
  return content;
}

CheckpointContent adopt_as_checkpoint(const Dict& dict) {
  const std::set<std::string> reserved = reserved_keys();
  CheckpointContent content;
  Pairs others;
  for (const auto& pair : dict.pairs) {
    Pairs& group = reserved.contains(key_of(*pair.first)) ? content.fields : others;
    group.push_back(pair);
  }
  if (!others.empty()) content.hyperparameters = std::move(others);
  return content;
}

Node* add_checkpoint(Graph& graph, const CheckpointParts& parts) {
  CheckpointContent content;
  const auto add = [&](std::string_view name, Node* value) {
    if (value) content.fields.emplace_back(graph.text(name), value);
  };
  const auto number = [&](const auto& value) { return value ? graph.add(*value) : nullptr; };
  const auto [module, optimizer, scheduler] = kCheckpointStates;
  add(module, parts.module);
  add(optimizer, parts.optimizer);
  add(scheduler, parts.scheduler);
  add("epoch", number(parts.epoch));
  add("step", number(parts.step));
  add("loss", number(parts.loss));
  add("extra", parts.extra);
  if (parts.hyperparameters) {
    if (!parts.hyperparameters->is<Dict>())
      throw std::invalid_argument("hyperparameters must be a Dict");
    content.hyperparameters = parts.hyperparameters->as<Dict>()->pairs;
  }
  return graph.add(lay_out_checkpoint(graph, content));
}

}  // namespace tensorkeep
