#include "value/paths.hpp"

#include <algorithm>
#include <array>
#include <unordered_map>

#include <fmt/format.h>

#include "base/depth_guard.hpp"
#include "base/scratch.hpp"
#include "tensorkeep/text.hpp"
#include "value/budget.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

constexpr std::array<std::string_view, 3> kModuleTables{"_parameters", "_buffers", "_modules"};

std::string scalar_label(const Node& key) {
  return key.visit(Overloaded{
      [](const Text& text) { return text.utf8; },
      [](const Bytes& bytes) { return bytes.data; },
      [](std::int64_t number) { return std::to_string(number); },
      [](double number) { return fmt::format("{}", number); },
      [](bool flag) { return std::string(flag ? "True" : "False"); },
      [](const auto&) { return std::string("None"); },
  });
}

void add_items(const Items& items, Role role, std::vector<Child>& children) {
  for (std::size_t i = 0; i < items.size(); ++i) {
    children.push_back({std::to_string(i), items[i], role});
  }
}

void add_pairs(const Pairs& pairs, Role role, std::vector<Child>& children) {
  if (children.empty()) children.reserve(pairs.size());
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    const auto [key, value] = pairs[i];
    if (is_scalar(*key)) {
      children.push_back({scalar_label(*key), value, role});
    } else {
      // Such a key has no short name and may be a tensor itself, as in an optimizer's state.
      children.push_back({fmt::format("key{}", i), key, Role::Attribute});
      children.push_back({fmt::format("value{}", i), value, role});
    }
  }
}

void add_state(Node* state, std::vector<Child>& children) {
  if (!state) return;
  if (const auto* dict = state->as<Dict>()) {
    add_pairs(dict->pairs, Role::Attribute, children);
  } else {
    children.push_back({"state", state, Role::Attribute});
  }
}

void add_module(const Dict& attributes, std::vector<Child>& children) {
  for (const std::string_view table : kModuleTables) {
    add_pairs(attributes.find(table)->as<Dict>()->pairs, Role::Member, children);
  }
  Pairs others = attributes.pairs;
  std::erase_if(others, [](const auto& pair) {
    const Text* key = pair.first->template as<Text>();
    return key && std::ranges::find(kModuleTables, key->utf8) != kModuleTables.end();
  });
  add_pairs(others, Role::Attribute, children);
}

const Dict* as_module_attributes(const Node* node) {
  const Dict* dict = node ? node->as<Dict>() : nullptr;
  const auto has_table = [&](std::string_view name) {
    const Node* table = dict->find(name);
    return table && table->is<Dict>();
  };
  return dict && std::ranges::all_of(kModuleTables, has_table) ? dict : nullptr;
}

/// Sorting hashes takes far less memory than a table.
bool may_have_equal_paths(const std::vector<NamedNode>& places) {
  std::vector<std::size_t> hashes;
  hashes.reserve(places.size());
  for (const NamedNode& place : places) hashes.push_back(std::hash<std::string>()(place.path));
  std::ranges::sort(hashes);
  return std::ranges::adjacent_find(hashes) != hashes.end();
}

class TensorLister {
 public:
  explicit TensorLister(Node& root) : root_(root), budget_({&root}) {}

  std::vector<NamedNode> list() {
    visit(root_, true);
    make_paths_unique(found_);
    return std::move(found_);
  }

 private:
  /// What a visit added to `found_`, and the length of the path that it was made under.
  struct Visited {
    std::size_t begin = 0;
    std::size_t end = 0;
    std::size_t prefix = 0;
  };

  void visit(Node& node, bool through_members) {
    if (is_scalar(node)) return;
    const auto* tensor = node.as<Tensor>();
    const bool is_listed =
        tensor && tensor->layout != Layout::RawStorage && tensor->layout != Layout::Wrapper;
    if (is_listed) record(path_, node);
    if (is_listed && (!tensor->attributes || tensor->layout == Layout::Jagged)) return;

    // A shared member is listed again under its other name. Back-references, such as hooks and
    // bound methods hold, are not: they would multiply the list.
    const auto [entry, is_new] = visited_.try_emplace(&node);
    Visited& visited = entry->second;
    if (!is_new) {
      for (std::size_t i = visited.begin; through_members && i < visited.end; ++i) {
        record(path_ + found_[i].path.substr(visited.prefix), *found_[i].node);
      }
      return;
    }
    const DepthGuard guard(depth_);
    const std::size_t begin = found_.size();
    const std::size_t prefix = path_.size();
    for (const Child& child : children_of(node)) {
      if (depth_ > 1) path_ += '.';
      path_ += child.label;
      // A label is no more than an entry's worth unless it is long.
      budget_.spend_on_path(child.label.size() < kShortString ? std::string_view() : child.label);
      visit(*child.node, through_members && child.role == Role::Member);
      path_.resize(prefix);
    }
    visited = {begin, found_.size(), prefix};
  }

  void record(std::string path, Node& node) {
    budget_.spend_on_path(path);
    found_.push_back({std::move(path), &node});
  }

  Node& root_;
  std::vector<NamedNode> found_;
  std::unordered_map<const Node*, Visited> visited_;
  std::string path_;
  Budget budget_;
  int depth_ = 0;
};

}  // namespace

const Dict* module_attributes(const Node& node) {
  const auto* object = node.as<Object>();
  if (!object) return nullptr;
  if (object->state) return as_module_attributes(object->state);
  // An fx GraphModule passes its attributes to the function that rebuilds it.
  return object->arguments().empty() ? nullptr : as_module_attributes(object->arguments().front());
}

Node* compiled_module(const Node& node) {
  const auto* object = node.as<Object>();
  const Name* type = object ? object->callee_name() : nullptr;
  const bool is_wrapper = type && type->is("torch._dynamo.eval_frame", "OptimizedModule");
  return is_wrapper && !object->arguments().empty() ? object->arguments().front() : nullptr;
}

std::vector<Child> children_of(const Node& node) {
  std::vector<Child> children;
  if (const Items* items = sequence_of(node)) {
    add_items(*items, Role::Member, children);
  } else if (const auto* set = node.as<Set>()) {
    add_items(set->items, Role::Member, children);
  } else if (const auto* dict = node.as<Dict>()) {
    add_pairs(dict->pairs, Role::Member, children);
    add_state(dict->attributes, children);
  } else if (const auto* tensor = node.as<Tensor>()) {
    add_state(tensor->attributes, children);
  } else if (Node* inner = compiled_module(node)) {
    children.push_back({"_orig_mod", inner, Role::Member});
  } else if (const Dict* attributes = module_attributes(node)) {
    add_module(*attributes, children);
  } else if (const auto* object = node.as<Object>()) {
    add_items(object->items, Role::Member, children);
    add_pairs(object->pairs, Role::Member, children);
    add_state(object->state, children);
    add_items(object->arguments(), Role::Attribute, children);
    add_state(object->kwargs, children);
    if (!object->callee_name()) children.push_back({"__class__", object->callee, Role::Attribute});
  }
  return children;
}

// Keys may have dots of their own, so the longest that matches wins.
Node* follow_path(Node& root, std::string_view path) {
  Node* node = &root;
  while (node && !path.empty()) {
    Node* next = nullptr;
    std::size_t matched = 0;
    for (const Child& child : children_of(*node)) {
      const std::size_t size = child.label.size();
      if (size > matched && path.starts_with(child.label) &&
          (size == path.size() || path[size] == '.')) {
        next = child.node;
        matched = size;
      }
    }
    node = next;
    path.remove_prefix(std::min(matched + 1, path.size()));
  }
  return node;
}

std::string join_path(std::string_view parent, std::string_view label) {
  return parent.empty() ? std::string(label) : fmt::format("{}.{}", parent, label);
}

void make_paths_unique(std::vector<NamedNode>& places) {
  if (!may_have_equal_paths(places)) return;
  ScratchMap<std::string, int> taken;
  taken.reserve(places.size());
  for (NamedNode& entry : places) {
    int& uses = taken[entry.path];
    if (++uses == 1) continue;
    std::string unique = fmt::format("{}#{}", entry.path, uses);
    while (!taken.try_emplace(unique, 1).second) unique = fmt::format("{}#{}", entry.path, ++uses);
    entry.path = std::move(unique);
  }
}

std::vector<NamedNode> named_tensors(Node& root) { return TensorLister(root).list(); }

std::string describe_place(Node& root, const Node& target) {
  struct Step {
    Node* node;
    std::size_t parent;
    std::string label;
  };
  // Breadth first, for the shortest path. The parts of a tensor go by the tensor's own name.
  const auto is_target = [&](const Node& node) {
    const auto* tensor = node.as<Tensor>();
    return &node == &target || (tensor && std::ranges::any_of(tensor->parts, [&](const auto& part) {
                                  return part.second == &target;
                                }));
  };
  if (is_target(root)) return "the top-level value";
  std::vector<Step> steps{{&root, 0, ""}};
  NodeSet seen;
  seen.insert(root);
  Budget budget({&root});
  for (std::size_t i = 0; i < steps.size(); ++i) {
    for (Child& child : children_of(*steps[i].node)) {
      budget.spend_on_path({});
      if (is_target(*child.node)) {
        std::string path = std::move(child.label);
        for (std::size_t at = i; at != 0; at = steps[at].parent) {
          path = join_path(steps[at].label, path);
        }
        return in_quotes(path);
      }
      if (seen.insert(*child.node)) steps.push_back({child.node, i, std::move(child.label)});
    }
  }
  return "an unnamed value";
}

}  // namespace tensorkeep
