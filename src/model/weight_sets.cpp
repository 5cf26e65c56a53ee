#include "model/weight_sets.hpp"

#include <algorithm>
#include <map>

#include "base/depth_guard.hpp"
#include "model/checkpoint.hpp"
#include "model/folder_value.hpp"
#include "model/labels.hpp"
#include "model/module_weights.hpp"
#include "tensorkeep/error.hpp"
#include "value/numbers.hpp"
#include "value/numpy.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

using Kind = WeightSet::Kind;

/// What the labels above a value say that it is part of.
enum class Context : std::uint8_t {
  Unknown,
  Optimizer,
  Settings,
  Metrics,
  RandomState,
  Module,  ///< The attributes that a module leaves out of its state dict.
};

/// What tells a weight from a metric or a random state.
struct Traits {
  std::uint64_t elements = 0;
  std::size_t rank = 0;
  std::optional<DType> dtype{};
  bool is_parameter = false;

  bool is_integer() const { return dtype && tensorkeep::is_integer(*dtype); }
};

Traits traits_of(const Node& weight) {
  if (const auto* tensor = weight.as<Tensor>()) {
    return {tensor->numel(), tensor->shape.size(), tensor->dtype,
            tensor->is_parameter || tensor->type};
  }
  if (const std::optional<NumpyArray> array = numpy_array(weight)) {
    return {Tensor{.shape = array->shape}.numel(), array->shape.size(), tensor_dtype(*array)};
  }
  return {.is_parameter = true};
}

// The Mersenne twisters of torch and NumPy, which need no label.
bool is_twister_state(const Traits& traits) {
  return traits.rank == 1 && ((traits.dtype == DType::UInt8 && traits.elements == 5056) ||
                              (traits.dtype == DType::UInt32 && traits.elements == 624));
}

// In {"cpu": ..., "cuda": ...}, the states of the GPUs are known by that of the CPU.
Context context_among(const std::vector<Child>& children, Context outer) {
  const bool has_cpu_state = std::ranges::any_of(children, [](const Child& child) {
    return (child.label == "cpu" || child.label == "torch") &&
           is_twister_state(traits_of(*child.node));
  });
  return has_cpu_state && outer == Context::Unknown ? Context::RandomState : outer;
}

bool is_random_state(const Child& child) {
  const Traits traits = traits_of(*child.node);
  const bool is_buffer = child.label.find('.') != std::string::npos;
  return !is_buffer && (is_twister_state(traits) ||
                        (traits.is_integer() && Label(child.label).names_random_state()));
}

/// Whether a tensor that is not part of a state dict is recognisably not a weight.
bool is_something_else(const Child& child, Context context) {
  const Traits traits = traits_of(*child.node);
  if (traits.is_parameter) return false;
  if (context == Context::Module || is_random_state(child)) return true;
  if (context == Context::RandomState && traits.is_integer()) return true;
  const Label label(child.label);
  // A network may be called "opt" or "noise_scheduler" too.
  if (context == Context::Optimizer) return !label.names_layer_weight();
  if (label.mentions_weight()) return false;
  if (traits.rank > 1) return context == Context::Settings && traits.is_integer();
  if (context == Context::Settings || context == Context::Metrics || label.names_metrics())
    return true;
  return traits.elements == 1 && label.mentions_metric();
}

bool may_be_weight(const Child& child) {
  if (numpy_scalar(*child.node)) return Label(child.label).mentions_weight();
  return is_weight(*child.node) && !is_random_state(child);
}

// EasyDict and its like are objects to a pickle, but dicts to their users.
const Pairs* pairs_of(const Node& node) {
  if (const auto* dict = node.as<Dict>()) return &dict->pairs;
  const auto* object = node.as<Object>();
  return object && !object->pairs.empty() ? &object->pairs : nullptr;
}

/// Whether state_dict() made it.
bool has_versions(const Node& node) {
  const auto* dict = node.as<Dict>();
  return dict && dict->attributes && dict->attributes->as<Dict>()->find("_metadata");
}

bool is_state_dict(const Node& node) {
  const Pairs* pairs = pairs_of(node);
  if (!pairs || pairs->empty()) return false;
  const bool is_marked = has_versions(node);
  return std::ranges::all_of(*pairs, [&](const auto& pair) {
    const Text* key = pair.first->template as<Text>();
    // torch's own state dicts hold other values under these names.
    return key && (is_marked || is_weight(*pair.second) || key->utf8.ends_with("_extra_state") ||
                   key->utf8.find("_packed_params") != std::string::npos);
  });
}

/// An optimizer, its state dict, or a random generator.
bool is_training_object(const Node& node) {
  const auto* object = node.as<Object>();
  if (const Name* type = object ? object->callee_name() : nullptr) {
    if (type->module.starts_with("numpy.random") || type->is("torch._C", "Generator")) return true;
  }
  const Node* state = object ? object->state : &node;
  const Dict* fields = state ? state->as<Dict>() : nullptr;
  return fields && fields->find("param_groups") && fields->find("state") && !is_module(node);
}

Context context_under(const Label& label, Context outer) {
  if (outer == Context::Module || outer == Context::Optimizer) return outer;
  if (label.names_optimizer()) return Context::Optimizer;
  if (label.names_random_state()) return Context::RandomState;
  if (label.names_settings()) return Context::Settings;
  if (label.names_metrics()) return Context::Metrics;
  return label.names_model() ? Context::Unknown : outer;
}

bool has_members(const Node& node) {
  return sequence_of(node) || node.is<Dict>() || node.is<Object>() || node.is<Set>();
}

struct Place {
  std::string path;
  Context context = Context::Unknown;
  bool is_in_object = false;
};

class Survey {
 public:
  explicit Survey(Budget& budget) : budget_(budget) {}

  std::vector<WeightSet> run(const NamedNode& start) {
    start_ = start.node;
    visit(*start.node, {start.path});
    return std::move(sets_);
  }

 private:
  void visit(Node& node, const Place& place) {
    const DepthGuard guard(depth_);
    budget_.spend_on_path(place.path);
    if (is_module(node)) return visit_module(node, place);
    const bool is_new = seen_[place.context].insert(node);
    // A state dict that is shared has each of its names.
    if (!is_new && !state_dicts_.contains(node)) return;
    if (is_training_object(node)) return visit_beside_optimizer(node, place);
    if (Node* weights = checkpoint_weights(node)) {
      return visit(*weights,
                   {join_path(place.path, kModuleStateKey), place.context, place.is_in_object});
    }
    if (const std::optional<FolderLayout> layout = folder_layout_of(node))
      return visit_folder(node, *layout, place);
    const std::vector<Child> children = members_of(node);
    if (place.context != Context::Module && is_state_dict(node)) {
      return visit_state_dict(node, children, place);
    }
    visit_container(node, children, place);
  }

  void visit_folder(Node& folder, const FolderLayout& layout, const Place& place) {
    std::vector<Child> files = members_of(folder);
    std::erase_if(files, [&](const Child& file) {
      return layout.model.empty() ? !layout.checkpoints.contains(file.label)
                                  : file.label != layout.model;
    });
    visit_container(folder, files, place);
  }

  /// An optimizer's state dict may have been merged with the rest of a checkpoint.
  void visit_beside_optimizer(Node& node, const Place& place) {
    if (!node.is<Dict>()) return;
    std::vector<Child> children = members_of(node);
    std::erase_if(children, [](const Child& child) {
      return child.label == "state" || child.label == "param_groups";
    });
    visit_container(node, children, place);
  }

  void visit_module(Node& module, const Place& place) {
    if (place.context == Context::Module && registered_.contains(module)) return;
    WeightSet set{Kind::Module, place.path, &module, {}, place.is_in_object};
    try {
      set.weights = module_weights(module, place.path, budget_);
    } catch (const FormatError&) {
      set.refusal = std::current_exception();
    }
    const bool is_listed = !set.refusal;
    if (!set.weights.empty() || !is_listed || &module == start_) sets_.push_back(std::move(set));
    if (is_listed) visit_unregistered(module, place.path);
  }

  /// Looks for what state_dict() would miss, such as layers that are kept in a plain list.
  void visit_unregistered(Node& module, const std::string& path) {
    if (!registered_.insert(module)) return;
    const DepthGuard guard(depth_);
    std::vector<Child> attributes;
    for (Child& child : members_of(module)) {
      if (child.role == Role::Attribute) {
        attributes.push_back(std::move(child));
      } else if (is_module(*child.node)) {
        visit_unregistered(*child.node, join_path(path, child.label));
      } else {
        visit_tensor_attributes(child, path);
      }
    }
    visit_container(module, attributes, {path, Context::Module, true});
  }

  void visit_state_dict(Node& dict, const std::vector<Child>& children, const Place& place) {
    WeightSet set{Kind::StateDict, place.path, &dict, {}, place.is_in_object};
    for (const Child& child : children) {
      if (child.role == Role::Member) set.weights.push_back({child.label, child.node});
    }
    const Context context = context_among(children, place.context);
    const auto is_other = [&](const Child& child) {
      return is_weight(*child.node) && is_something_else(child, context);
    };
    // The dict that was asked for is taken at its word, unless it holds a random state.
    if (!has_versions(dict) && std::ranges::all_of(children, is_other) &&
        (&dict != start_ || std::ranges::any_of(children, is_random_state))) {
      return;
    }
    state_dicts_.insert(dict);
    sets_.push_back(std::move(set));
    for (const Child& child : children) visit_tensor_attributes(child, place.path);
  }

  void visit_container(Node& node, const std::vector<Child>& children, const Place& place) {
    const Context context = context_among(children, place.context);
    const bool is_dict = pairs_of(node) && context != Context::Module;
    WeightSet set{is_dict ? Kind::Loose : Kind::Unnamed, place.path, &node, {}, place.is_in_object};
    const bool is_asked_for = &node == start_ && !place.path.empty();
    const auto is_unexplained = [&](const Child& child) {
      if (!is_weight(*child.node) || is_random_state(child)) return false;
      return !is_something_else(child, context) ||
             (is_asked_for && traits_of(*child.node).rank > 0);
    };
    // Beside a weight, what looks like a counter may be a buffer.
    const bool takes_all = is_dict && std::ranges::any_of(children, is_unexplained);
    for (const Child& child : children) {
      if (takes_all ? may_be_weight(child) : is_unexplained(child))
        set.weights.push_back({child.label, child.node});
    }
    if (!set.weights.empty()) sets_.push_back(std::move(set));

    for (const Child& child : children) {
      if (child.node->is<Tensor>() && context == Context::Unknown)
        visit_tensor_attributes(child, place.path);
      if (!has_members(*child.node) || is_weight(*child.node) || is_empty(*child.node)) continue;
      const Label label(child.label);
      if (child.label == kCheckpointKey || label.names_bookkeeping()) continue;
      const bool is_item =
          sequence_of(node) || node.is<Dict>() || (is_dict && child.role == Role::Member);
      const bool is_in_object = (place.is_in_object || !is_item) && !label.names_model();
      visit(*child.node,
            {join_path(place.path, child.label), context_under(label, context), is_in_object});
    }
  }

  /// A state dict drops these, and they may be the scales of quantized codes.
  void visit_tensor_attributes(const Child& child, const std::string& parent) {
    const auto* tensor = child.node->as<Tensor>();
    if (!tensor || !tensor->attributes || tensor->layout == Layout::Wrapper ||
        tensor->layout == Layout::Jagged)
      return;
    if (!seen_[Context::Unknown].insert(*child.node)) return;
    const DepthGuard guard(depth_);
    visit_container(*child.node, members_of(*child.node),
                    {join_path(parent, child.label), Context::Unknown, true});
  }

  std::vector<Child> members_of(const Node& node) {
    std::vector<Child> children = children_of(node);
    for (const Child& child : children) budget_.spend_on_path(child.label);
    if (node.is<Dict>()) {
      std::erase_if(children, [](const Child& child) {
        return child.role == Role::Attribute && child.label == "_metadata";
      });
    }
    return children;
  }

  static bool is_empty(const Node& node) {
    return node.is<Dict>() && node.as<Dict>()->pairs.empty();
  }

  Budget& budget_;
  const Node* start_ = nullptr;
  std::vector<WeightSet> sets_;
  std::map<Context, NodeSet> seen_;
  NodeSet state_dicts_;
  NodeSet registered_;  ///< The modules that are part of a set.
  int depth_ = 0;
};

}  // namespace

bool is_weight(const Node& node) {
  if (node.is<Tensor>()) return true;
  const auto* object = node.as<Object>();
  if (!object || !object->callee_name()) return false;
  if (object->callee_name()->qualname.starts_with("Uninitialized")) return true;
  const std::optional<NumpyArray> array = numpy_array(node);
  // Not objects, text or times.
  return array && !array->data->is<List>() && numpy_code(*array->dtype).find_first_of("USMm") != 0;
}

std::vector<WeightSet> find_weight_sets(const NamedNode& start, Budget& budget) {
  return Survey(budget).run(start);
}

}  // namespace tensorkeep
