#include "inspect/weights.hpp"

#include <algorithm>
#include <array>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "inspect/checkpoint.hpp"
#include "value/budget.hpp"
#include "value/compact.hpp"
#include "value/depth_guard.hpp"
#include "value/text.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

Tensor plain(Tensor tensor) {
  tensor.is_parameter = false;
  tensor.requires_grad = false;
  // A wrapper's data is in its attributes, so it cannot do without them or its class.
  if (tensor.layout != Layout::Wrapper) tensor.type = tensor.attributes = nullptr;
  return tensor;
}

/// Lists a module's weights as nn.Module.state_dict() does.
class ModuleWeights {
 public:
  std::vector<NamedNode> list(const Node& module, const std::string& place) {
    place_ = place;
    visit(module, "");
    return std::move(weights_);
  }

 private:
  void visit(const Node& module, const std::string& path) {
    const DepthGuard guard(depth_);
    if (const Node* inner = compiled_module(module))
      return visit(*inner, join_path(path, "_orig_mod"));
    const Dict* attributes = module_attributes(module);
    if (!attributes) refuse(module, path, "pickles a state of its own making");
    for (const auto& pair : attributes->pairs) {
      const auto* object = pair.second->as<Object>();
      const Name* type = object ? object->callee_name() : nullptr;
      if (type && type->qualname == "ScriptObject")
        refuse(module, path, "keeps its weights packed");
    }
    std::set<std::string_view> transient;
    const Node* names = attributes->find("_non_persistent_buffers_set");
    for (const Node* name : names && names->is<Set>() ? names->as<Set>()->items : Items{}) {
      if (const auto* text = name->as<Text>()) transient.insert(text->utf8);
    }
    for (const std::string_view table : {"_parameters", "_buffers", "_modules"}) {
      for (const auto& [key, value] : attributes->find(table)->as<Dict>()->pairs) {
        if (!key->is<Text>()) refuse(module, path, "has a member whose name is not text");
        const std::string& name = key->as<Text>()->utf8;
        if (value->is<None>() || (table == "_buffers" && transient.contains(name))) continue;
        std::string member = join_path(path, name);
        budget_.spend_on_path(member);
        table == "_modules" ? visit(*value, member)
                            : weights_.push_back({std::move(member), value});
      }
    }
  }

  [[noreturn]] void refuse(const Node& module, const std::string& path,
                           std::string_view why) const {
    const auto* object = module.as<Object>();
    const Name* type = object ? object->callee_name() : nullptr;
    throw FormatError(fmt::format(
        "the module {} ({}) {}, which only its class can turn into a state dict. Load the module "
        "with tk.load and call state_dict(), or read its tensors with tk.open",
        in_quotes(join_path(place_, path)), type ? printable(type->dotted()) : "of no named class",
        why));
  }

  std::string place_;
  std::vector<NamedNode> weights_;
  Budget budget_{0};
  int depth_ = 0;
};

bool is_weight(const Node& node) {
  if (const auto* tensor = node.as<Tensor>()) return tensor->layout != Layout::RawStorage;
  const auto* object = node.as<Object>();
  return object && object->callee_name() &&
         object->callee_name()->qualname.starts_with("Uninitialized");
}

// EasyDict and its like are objects to a pickle, but dicts to their users.
const Pairs* pairs_of(const Node& node) {
  if (const auto* dict = node.as<Dict>()) return &dict->pairs;
  const auto* object = node.as<Object>();
  return object && !object->pairs.empty() ? &object->pairs : nullptr;
}

bool is_state_dict(const Node& node) {
  const Pairs* pairs = pairs_of(node);
  if (!pairs || pairs->empty()) return false;
  const auto* dict = node.as<Dict>();
  const bool marked = dict && dict->attributes && dict->attributes->as<Dict>()->find("_metadata");
  return std::ranges::all_of(*pairs, [&](const auto& pair) {
    const Text* key = pair.first->template as<Text>();
    // torch's own state dicts hold other values under these names.
    return key && (marked || is_weight(*pair.second) || key->utf8.ends_with("_extra_state") ||
                   key->utf8.find("_packed_params") != std::string::npos);
  });
}

bool is_module(const Node& node) { return module_attributes(node) || compiled_module(node); }

std::vector<NamedNode> entries_of(const Node& node, bool tensors_only) {
  std::vector<NamedNode> entries;
  for (const auto& [key, value] : *pairs_of(node)) {
    if (!key->is<Text>() || (tensors_only && !is_weight(*value))) continue;
    entries.push_back({key->as<Text>()->utf8, value});
  }
  return entries;
}

class CandidateFinder {
 public:
  /// The places that hold weights, most likely ones only.
  std::vector<NamedNode> find(Node& root, const std::string& path) {
    search(root, path, 0);
    // Metrics are dicts of tensors too, but of single numbers.
    const auto only_scalars = [](const NamedNode& candidate) {
      return std::ranges::none_of(reachable({candidate.node}), [](const Node* node) {
        return node->is<Tensor>() && !node->as<Tensor>()->shape.empty();
      });
    };
    if (!std::ranges::all_of(found_, only_scalars)) std::erase_if(found_, only_scalars);
    return std::move(found_);
  }

 private:
  void search(Node& node, const std::string& path, int depth) {
    constexpr int kDeepest = 3;
    constexpr std::size_t kMostCandidates = 1000;
    if (depth > kDeepest || found_.size() >= kMostCandidates || !seen_.insert(node)) return;
    if (is_module(node) || is_state_dict(node)) return found_.push_back({path, &node});
    if (!pairs_of(node) && !sequence_of(node)) return;
    if (const auto* dict = node.as<Dict>(); dict && dict->find("param_groups")) return;
    if (has_loose_weights(node)) found_.push_back({path, &node});
    for (const Child& child : children_of(node)) {
      if (child.role == Role::Member && !is_bookkeeping(child.label)) {
        search(*child.node, join_path(path, child.label), depth + 1);
      }
    }
  }

  // A state dict into which someone has also put the epoch, say.
  static bool has_loose_weights(const Node& node) {
    return pairs_of(node) &&
           std::ranges::any_of(entries_of(node, true), [](const NamedNode& entry) {
             return entry.path.find('.') != std::string::npos || entry.path.ends_with("weight") ||
                    entry.path.ends_with("bias");
           });
  }

  // Where training frameworks keep tensors that are not the model's.
  static bool is_bookkeeping(std::string_view label) {
    constexpr auto kLabels = std::to_array<std::string_view>(
        {kCheckpointKey, "callbacks", "loops", "optimizer_states", "lr_schedulers",
         "hyper_parameters", "rng", "rng_state", "rng_states", "random_states"});
    return std::ranges::find(kLabels, label) != kLabels.end();
  }

  std::vector<NamedNode> found_;
  NodeSet seen_;
};

std::string list_keys(const std::vector<NamedNode>& places) {
  constexpr std::size_t kMostListed = 20;
  std::vector<std::string> keys;
  for (const NamedNode& place : places) {
    keys.push_back(keys.size() < kMostListed ? in_quotes(place.path) : "...");
    if (keys.size() > kMostListed) break;
  }
  return fmt::format("{}", fmt::join(keys, ", "));
}

NamedNode choose(Node& root, const std::optional<std::string>& key) {
  NamedNode start{key.value_or(""), follow_path(root, key.value_or(""))};
  if (!start.node) {
    throw FormatError(fmt::format("it has nothing under the key {}. Its weights are under: {}",
                                  in_quotes(start.path),
                                  list_keys(CandidateFinder().find(root, ""))));
  }
  const auto* dict = start.node->as<Dict>();
  if (dict && dict->pairs.empty()) return start;
  if (Node* weights =
          dict && dict->find(kCheckpointKey) ? dict->find("module_state_dict") : nullptr) {
    if (weights->is<Dict>()) return {join_path(start.path, "module_state_dict"), weights};
  }
  // An object with a state of its own making may be a module, and is refused as one.
  if (const auto* object = start.node->as<Object>(); object && !pairs_of(*start.node)) return start;

  const std::vector<NamedNode> candidates = CandidateFinder().find(*start.node, start.path);
  if (candidates.size() == 1 ||
      (key && !candidates.empty() && candidates.front().node == start.node)) {
    return candidates.front();
  }
  if (candidates.size() > 1) {
    throw FormatError(fmt::format(
        "it holds several sets of weights, under {}. Choose one with key=", list_keys(candidates)));
  }
  if (pairs_of(*start.node) && !entries_of(*start.node, true).empty()) return start;
  throw FormatError(
      fmt::format("{} is not a state dict or a module, and holds none. `tensorkeep show` "
                  "prints what is there, and tk.open reads any tensor",
                  key ? "the value under " + in_quotes(*key) : "its value"));
}

}  // namespace

Graph plain_values(const std::vector<NamedNode>& values, const Node* attributes) {
  Graph graph;
  Copier copier(graph);
  Dict dict{.ordered = true};
  for (const auto& [path, node] : values) {
    // As in state_dict(), tied weights become separate tensors over one storage.
    const auto* tensor = node->as<Tensor>();
    Node* copy = tensor ? graph.add(plain(*tensor)) : copier.copy(*node);
    if (tensor) for_each_edge(*copy, [&](Node*& edge) { edge = copier.copy(*edge); });
    dict.pairs.emplace_back(graph.text(path), copy);
  }
  if (attributes) dict.attributes = copier.copy(*attributes);
  graph.set_root(graph.add(std::move(dict)));
  compact(*graph.root());
  return graph;
}

Graph find_weights(Node& root, const std::optional<std::string>& key) {
  const auto [path, node] = choose(root, key);
  if (is_module(*node) || !pairs_of(*node)) return plain_values(ModuleWeights().list(*node, path));
  const auto* dict = node->as<Dict>();
  return plain_values(entries_of(*node, !is_state_dict(*node)), dict ? dict->attributes : nullptr);
}

}  // namespace tensorkeep
