#include "model/weights.hpp"

#include <algorithm>
#include <numeric>
#include <set>
#include <tuple>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "io/source.hpp"
#include "model/checkpoint.hpp"
#include "model/selector.hpp"
#include "model/weight_sets.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/text.hpp"
#include "value/compact.hpp"
#include "value/numpy.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

using Kind = WeightSet::Kind;
using Sets = std::vector<WeightSet>;

Tensor plain(Tensor tensor) {
  tensor.is_parameter = false;
  tensor.requires_grad = false;
  tensor.array = ArrayKind::None;
  // A wrapper's data is in its attributes, so it cannot do without them or its class.
  if (tensor.layout != Layout::Wrapper) tensor.type = tensor.attributes = nullptr;
  return tensor;
}

bool is_whole(const WeightSet& set) {
  return set.kind == Kind::Module || set.kind == Kind::StateDict;
}

/// Whether the set is a state dict as it stands, with no need for the caller to say so.
bool is_evident(const WeightSet& set) { return set.kind != Kind::Unnamed && !set.is_in_object; }

/// Equal for two weights that are one node, or the same view of one storage.
using Identity = std::tuple<const void*, DType, std::int64_t, Shape, Shape, bool, bool>;

Identity identity_of(const Node& weight) {
  const auto* tensor = weight.as<Tensor>();
  if (!tensor || !tensor->storage) return {&weight, {}, 0, {}, {}, false, false};
  return {tensor->storage.get(), tensor->dtype,      tensor->offset, tensor->shape,
          tensor->strides,       tensor->conjugated, tensor->negated};
}

/// Removes the sets that only repeat a better one, as a module does that is saved beside its state
/// dict. With `keep_names`, those that are evident stay all the same.
void drop_repeats(Sets& sets, bool keep_names) {
  if (sets.size() < 2) return;
  std::vector<std::size_t> best_first(sets.size());
  std::iota(best_first.begin(), best_first.end(), 0);
  std::ranges::stable_sort(best_first, std::greater(), [&](std::size_t i) {
    return std::pair(is_evident(sets[i]), sets[i].weights.size());
  });
  std::set<Identity> known;
  for (const std::size_t i : best_first) {
    WeightSet& set = sets[i];
    bool is_needed = set.weights.empty() || (keep_names && is_evident(set));
    for (const NamedNode& weight : set.weights)
      is_needed |= known.insert(identity_of(*weight.node)).second;
    if (!is_needed) set.node = nullptr;
  }
  std::erase_if(sets, [](const WeightSet& set) { return !set.node; });
}

std::string list_keys(const Sets& sets) {
  constexpr std::size_t kMostListed = 20;
  constexpr std::size_t kMostListedSingly = 4;
  std::vector<std::string> keys;
  for (const WeightSet& set : sets) {
    if (is_whole(set) || (set.weights.size() > kMostListedSingly && !set.path.empty())) {
      keys.push_back(in_quotes(set.path));
      continue;
    }
    for (const NamedNode& weight : set.weights)
      keys.push_back(in_quotes(join_path(set.path, weight.path)));
  }
  if (keys.size() > kMostListed) {
    keys[kMostListed] = fmt::format("and {} more", keys.size() - kMostListed);
    keys.resize(kMostListed + 1);
  }
  return fmt::format("{}", fmt::join(keys, ", "));
}

bool is_under(std::string_view path, std::string_view parent) {
  return parent.empty() || path == parent ||
         (path.starts_with(parent) && path[parent.size()] == '.');
}

/// The deepest key that takes all of the sets.
std::string common_key(Node& root, const Sets& sets) {
  std::string key = sets.front().path;
  const auto holds_all = [&] {
    return std::ranges::all_of(sets,
                               [&](const WeightSet& set) { return is_under(set.path, key); }) &&
           follow_path(root, key);
  };
  while (!key.empty() && !holds_all())
    key.resize(key.rfind('.') == std::string::npos ? 0 : key.rfind('.'));
  return key;
}

[[noreturn]] void refuse_to_choose(Node& root, const Sets& sets) {
  const WeightSet& first = sets.front();
  const std::string key = common_key(root, sets);
  const bool is_within_first = first.path == key && is_whole(first);
  const Remedy use_key(Remedy::Action::UseKey, in_quotes(key));
  if (sets.size() > 1 && is_within_first) {
    throw FormatError("it holds weights that its state dict would leave out, under " +
                          list_keys({sets.begin() + 1, sets.end()}),
                      use_key);
  }
  if (sets.size() > 1) {
    throw FormatError("it holds several sets of weights, under " + list_keys(sets),
                      {Remedy::Action::ChooseKey, in_quotes(key)});
  }
  const bool may_be_module = first.is_in_object || first.node->is<Object>();
  throw FormatError(
      fmt::format(
          "its value is not a state dict or a module, but holds weights under {}{}",
          list_keys(sets),
          may_be_module ? ", in an object of which only its class knows the real names" : ""),
      use_key);
}

[[noreturn]] void refuse_missing_key(Node& root, const std::string& key, Budget& budget) {
  Sets sets = find_weight_sets({"", &root}, budget);
  drop_repeats(sets, true);
  throw FormatError(fmt::format(
      "it has nothing under the key {}. {}", in_quotes(key),
      sets.empty() ? "It holds no weights" : "Its weights are under: " + list_keys(sets)));
}

WeightSet join(const NamedNode& start, const Sets& sets) {
  WeightSet all{Kind::Loose, start.path, start.node};
  for (const WeightSet& set : sets) {
    if (set.refusal) return set;
    std::string_view prefix = std::string_view(set.path).substr(start.path.size());
    if (!start.path.empty() && !prefix.empty()) prefix.remove_prefix(1);
    for (const auto& [name, node] : set.weights)
      all.weights.push_back({join_path(prefix, name), node});
  }
  return all;
}

WeightSet choose(Node& root, const std::optional<std::string>& key, Budget& budget) {
  NamedNode start{key.value_or(""), follow_path(root, key.value_or(""))};
  if (Node* weights = checkpoint_weights(*start.node))
    start = {join_path(start.path, kModuleStateKey), weights};
  if (start.node->is<Dict>() && start.node->as<Dict>()->pairs.empty())
    return {Kind::StateDict, start.path, start.node};
  if (is_weight(*start.node) && !start.path.empty())
    return {Kind::Unnamed, start.path, start.node, {start}};

  Sets sets = is_weight(*start.node) ? Sets() : find_weight_sets(start, budget);
  if (sets.empty()) {
    throw FormatError(fmt::format("{} is not a state dict or a module, and holds none",
                                  key ? "the value under " + in_quotes(*key) : "its value"),
                      Remedy::Action::ReadTensors);
  }
  const WeightSet& first = sets.front();
  if (key && first.node == start.node && is_whole(first)) return first;
  drop_repeats(sets, key.has_value());
  if (sets.size() == 1 && (key || is_evident(sets.front()))) return std::move(sets.front());
  if (!key) refuse_to_choose(root, sets);
  return join(start, sets);
}

// Under ZeRO stage 3 a module's parameters are empty, and their values are spread over the ranks.
void refuse_placeholders(Node& root, const std::vector<NamedNode>& weights) {
  const auto is_empty = [](const NamedNode& weight) {
    const auto* tensor = weight.node->as<Tensor>();
    return tensor && tensor->shape == Shape{0};
  };
  std::set<std::string_view> empty;
  for (const NamedNode& weight : weights) {
    if (is_empty(weight)) empty.insert(weight.path);
  }
  const bool is_deepspeed = root.is<Dict>() && root.as<Dict>()->find("param_shapes");
  for (const std::string_view name : empty) {
    constexpr std::string_view kWeight = "weight";
    // A batch norm that has been pruned away has no statistics either.
    const bool is_placeholder =
        name.ends_with(kWeight)
            ? !empty.contains(
                  fmt::format("{}running_mean", name.substr(0, name.size() - kWeight.size())))
            : is_deepspeed && empty.size() == weights.size();
    if (!is_placeholder) continue;
    throw FormatError(fmt::format("{} has the shape [0] in the file, so it is a placeholder for a "
                                  "weight that DeepSpeed's ZeRO-3 or FSDP keeps elsewhere",
                                  in_quotes(name)),
                      "Gather the weights first, for DeepSpeed with the zero_to_fp32.py in the "
                      "checkpoint's folder");
  }
}

/// Replaces NumPy's scalars and unusual arrays by tensors in `scratch`, where torch has their
/// dtype.
void objects_to_tensors(std::vector<NamedNode>& weights, Graph& scratch, Budget& budget) {
  ScratchMap<const Node*, Node*> converted;
  for (auto& [name, node] : weights) {
    std::optional<NumpyArray> array = numpy_array(*node);
    if (!array) array = numpy_scalar(*node);
    const std::optional<DType> dtype = array ? tensor_dtype(*array) : std::nullopt;
    if (!array || !dtype || name.ends_with("_extra_state")) continue;
    Node*& known = converted[node];
    if (!known) {
      Tensor tensor = view_as_tensor(*array, *dtype);
      budget.spend(tensor.nbytes() / kArrayDiscount, "copying its NumPy arrays");
      tensor.storage = own(read_verified(tensor.storage));
      known = scratch.add(std::move(tensor));
    }
    node = known;
  }
}

/// A state dict's `_metadata`, as far as it is plain data: {path: {"version": 1}}.
Node* copy_versions(const Node& attributes, Graph& graph) {
  Node* versions = attributes.as<Dict>()->find("_metadata");
  if (!versions || !versions->is<Dict>()) return nullptr;
  Copier copier(graph);
  const auto is_plain = [](const Node* node) {
    return !node->is<Object>() && !node->is<Name>() && !node->is<Tensor>();
  };
  if (!std::ranges::all_of(reachable({versions}), is_plain)) return nullptr;
  Dict copy{.ordered = versions->as<Dict>()->ordered};
  for (const auto& [path, entry] : versions->as<Dict>()->pairs) {
    if (path->is<Text>() && entry->is<Dict>())
      copy.pairs.emplace_back(copier.copy(*path), copier.copy(*entry));
  }
  return graph.add(Dict{{{graph.text("_metadata"), graph.add(std::move(copy))}}});
}

Graph weights_under(Node& root, const std::optional<std::string>& key, Budget& budget) {
  WeightSet set = choose(root, key, budget);
  if (set.refusal) std::rethrow_exception(set.refusal);
  if (set.kind != Kind::StateDict) make_paths_unique(set.weights);
  refuse_placeholders(root, set.weights);
  Graph tensors;
  objects_to_tensors(set.weights, tensors, budget);
  const auto* dict = set.node->as<Dict>();
  return plain_values(set.weights, dict ? dict->attributes : nullptr);
}

/// For a key that ends inside a flat state dict, as "model.body" or just "body" does in
/// {"model": {"body.weight": ...}}.
std::optional<Graph> find_submodule(Node& root, const std::string& key, Budget& budget) {
  std::size_t dot = key.rfind('.');
  while (dot != std::string::npos && !follow_path(root, key.substr(0, dot)))
    dot = dot == 0 ? std::string::npos : key.rfind('.', dot - 1);
  std::string prefix = key.substr(dot + 1) + (key.ends_with('.') ? "" : ".");
  Graph weights;
  try {
    weights = weights_under(
        root, dot == std::string::npos ? std::nullopt : std::optional(key.substr(0, dot)), budget);
  } catch (const FormatError&) {
    return std::nullopt;
  }
  Pairs& pairs = weights.root()->as<Dict>()->pairs;
  const auto is_outside = [&](const auto& pair) {
    return !pair.first->template as<Text>()->utf8.starts_with(prefix);
  };
  if (!pairs.empty() && std::ranges::all_of(pairs, is_outside)) {
    const std::string& first = pairs.front().first->as<Text>()->utf8;
    prefix.insert(0, first, 0, length_of_wrappers(first));
  }
  std::erase_if(pairs, is_outside);
  if (pairs.empty()) return std::nullopt;
  select(weights, {.rename = {{prefix, ""}}});
  compact(*weights.root());
  return weights;
}

}  // namespace

Graph plain_values(const std::vector<NamedNode>& values, const Node* attributes) {
  Graph graph;
  Copier copier(graph);
  Dict dict{.ordered = true};
  for (const auto& [path, node] : values) {
    // As in state_dict(), tied weights become separate tensors over one storage.
    const auto* tensor = node->as<Tensor>();
    if (tensor && tensor->is_array() && path.ends_with("_extra_state")) tensor = nullptr;
    Node* copy = tensor ? graph.add(plain(*tensor)) : copier.copy(*node);
    if (tensor) for_each_edge(*copy, [&](Node*& edge) { edge = copier.copy(*edge); });
    dict.pairs.emplace_back(graph.text(path), copy);
  }
  if (attributes) dict.attributes = copy_versions(*attributes, graph);
  graph.set_root(graph.add(std::move(dict)));
  compact(*graph.root());
  return graph;
}

Graph find_weights(Node& root, const std::optional<std::string>& key) {
  Budget budget({&root});
  if (!key || follow_path(root, *key)) return weights_under(root, key, budget);
  if (std::optional<Graph> submodule = find_submodule(root, *key, budget))
    return std::move(*submodule);
  refuse_missing_key(root, *key, budget);
}

}  // namespace tensorkeep
