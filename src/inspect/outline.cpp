#include "inspect/outline.hpp"

#include <algorithm>
#include <optional>
#include <span>
#include <unordered_map>

#include "base/depth_guard.hpp"
#include "model/describe.hpp"
#include "tensorkeep/checkpoint.hpp"
#include "tensorkeep/text.hpp"
#include "value/budget.hpp"
#include "value/compact.hpp"
#include "value/paths.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

// About what the node takes in a pickle, without its children.
std::uint64_t own_bytes(const Node& node) {
  return node.visit(Overloaded{
      [](double) -> std::uint64_t { return 9; },
      [](std::int64_t value) -> std::uint64_t { return value >= 0 && value < 256 ? 2 : 5; },
      [](const BigInt& value) -> std::uint64_t { return value.bytes.size(); },
      [](const Text& value) -> std::uint64_t { return value.utf8.size() + 5; },
      [](const Bytes& value) -> std::uint64_t { return value.data.size() + 5; },
      [](const auto&) -> std::uint64_t { return 1; },
  });
}

// What would be left of the storage after compact().
std::uint64_t viewed_bytes(const StorageUse& use) {
  if (is_whole_buffer(use)) return use.storage->size();
  Graph scratch;
  Tuple views;
  for (const Node* node : use.tensors) {
    Tensor view = *node->as<Tensor>();
    view.parts.clear();
    view.type = view.attributes = nullptr;
    views.items.push_back(scratch.add(std::move(view)));
  }
  std::uint64_t bytes = 0;
  for (const StorageUse& part : compact(*scratch.add(std::move(views))))
    bytes += part.storage->size();
  return std::min(bytes, use.storage->size());
}

bool is_number(const Place& place) {
  return !place.label.empty() && place.label.find_first_not_of("0123456789") == std::string::npos;
}

using Places = std::span<Place*>;

std::vector<Place> group_by_dots(Places places, std::size_t depth);

Place group_of(std::string label, Places members, std::size_t depth) {
  Place group{.label = std::move(label)};
  for (Place* member : members) {
    member->label.erase(0, group.label.size() + 1);
    group.has_tensors |= member->has_tensors;
    group.bytes += member->bytes;
    group.unused_bytes += member->unused_bytes;
  }
  group.children = group_by_dots(members, depth + 1);
  if (group.children.size() > 1 || is_number(group)) return group;
  Place only = std::move(group.children.front());
  only.label = group.label + "." + only.label;
  return only;
}

// Turns the places "a.x" and "a.y" into a group "a" that holds "x" and "y", and moves from them.
std::vector<Place> group_by_dots(Places places, std::size_t depth) {
  constexpr std::size_t kDeepest = 32;
  const auto prefix_of = [&](const Place* place) -> std::optional<std::string_view> {
    const std::size_t dot = place->label.find('.');
    if (dot == std::string::npos || depth >= kDeepest) return std::nullopt;
    return std::string_view(place->label).substr(0, dot);
  };
  // Each group's members come together, in the order of its first. Addresses give that order.
  std::ranges::stable_sort(places, {}, prefix_of);
  std::vector<Places> runs;
  for (std::size_t i = 0; i < places.size(); i += runs.back().size()) {
    const std::optional<std::string_view> prefix = prefix_of(places[i]);
    std::size_t end = i + 1;
    while (prefix && end < places.size() && prefix_of(places[end]) == prefix) ++end;
    runs.push_back(places.subspan(i, end - i));
  }
  std::ranges::sort(runs, {}, [](Places run) { return run.front(); });

  std::vector<Place> grouped;
  grouped.reserve(runs.size());
  bool has_groups = false;
  for (const Places run : runs) {
    const std::optional<std::string_view> prefix = prefix_of(run.front());
    has_groups |= prefix.has_value();
    grouped.push_back(prefix ? group_of(std::string(*prefix), run, depth)
                             : std::move(*run.front()));
  }
  // safetensors sorts its keys as text, which puts layer 10 before layer 2.
  const auto as_number = [](const Place& place) {
    return std::pair(place.label.size(), std::string_view(place.label));
  };
  if (has_groups && std::ranges::all_of(grouped, is_number) &&
      !std::ranges::is_sorted(grouped, {}, as_number))
    std::ranges::stable_sort(grouped, {}, as_number);
  return grouped;
}

void group_by_dots(std::vector<Place>& places) {
  std::vector<Place*> addresses;
  for (Place& place : places) addresses.push_back(&place);
  places = group_by_dots(addresses, 0);
}

bool is_detail(const Place& place, Role role, bool is_in_module) {
  constexpr std::uint64_t kSmallSetting = 1000;
  if (place.label == kCheckpointKey || (role == Role::Attribute && place.label == "_metadata"))
    return true;
  if (place.has_tensors || place.bytes >= kSmallSetting) return false;
  if (is_in_module && place.is_leaf) return true;
  if (role != Role::Attribute) return false;
  // An object, such as a model's configuration, is shown where it is first seen.
  return place.label.starts_with('_') ||
         (is_in_module && (!place.node->is<Object>() || !place.same_as.empty()));
}

class Outliner {
 public:
  explicit Outliner(Node& root) : root_(root), budget_({&root}) {}

  Outline run() {
    for (const StorageUse& use : storages_of(root_)) divide(use);
    find_shared();
    visit(root_, outline_.root, "");
    return std::move(outline_);
  }

 private:
  struct Bytes {
    std::uint64_t viewed = 0;
    std::uint64_t unused = 0;
  };

  // A module's children are two edges away from it, so the whole of a shared table counts.
  void find_shared() {
    NodeSet seen;
    seen.insert(root_);
    Items met_again;
    for (Node* node : reachable_but_scalars({&root_})) {
      for_each_edge(*node, [&](Node* child) {
        if (!is_scalar(*child) && !seen.insert(*child)) met_again.push_back(child);
      });
    }
    for (const Node* node : reachable_but_scalars(met_again)) shared_.insert(*node);
  }

  void divide(const StorageUse& use) {
    std::uint64_t left = viewed_bytes(use);
    outline_.tensor_bytes += left;
    const Tensor& first = *use.tensors.front()->as<Tensor>();
    shares_[&first].unused = use.storage->size() - left;
    for (const Node* node : use.tensors) {
      const Tensor& tensor = *node->as<Tensor>();
      if (&tensor != &first && is_same_view(tensor, first)) {
        ties_[&tensor] = &first;
        shared_.insert(*use.tensors.front());
        continue;
      }
      const std::uint64_t taken = std::min({left, tensor.nbytes(), tensor.extent()});
      left -= taken;
      shares_[&tensor].viewed = taken;
      DTypeTotal& total = outline_.totals[tensor.dtype];
      total.tensors += 1;
      total.elements += tensor.numel();
      total.bytes += taken;
    }
    shares_[&first].viewed += left;
    outline_.totals[first.dtype].bytes += left;
  }

  void visit(Node& node, Place& place, const std::string& path) {
    const DepthGuard guard(depth_);
    place.node = &node;
    place.is_leaf = leaves_.is_leaf(node);
    place.has_tensors = node.is<Tensor>();
    if (!place.is_leaf) {
      const auto tie = ties_.find(node.as<Tensor>());
      const void* identity = tie != ties_.end()  ? tie->second
                             : node.is<Tensor>() ? node.as<Tensor>()
                                                 : static_cast<const void*>(&node);
      if (tie != ties_.end() || shared_.contains(node)) {
        const auto [entry, is_new] =
            first_paths_.try_emplace(identity, path.empty() ? "the top" : in_quotes(path));
        if (!is_new) place.same_as = entry->second;
      }
      if (!expanded_.insert(node)) return;
      counted_.insert(node);
      add_children(node, place, path);
    }
    count_rest(node, place);
  }

  void add_children(Node& node, Place& place, const std::string& path) {
    const bool is_module = module_attributes(node) != nullptr;
    std::vector<Child> children = children_of(node);
    place.children.reserve(children.size());
    for (Child& child : children) {
      const std::string child_path = join_path(path, child.label);
      budget_.spend_on_path(child_path);
      Place& inner = place.children.emplace_back(Place{.label = std::move(child.label)});
      visit(*child.node, inner, child_path);
      inner.is_detail = is_detail(inner, child.role, is_module);
      place.has_tensors |= inner.has_tensors;
      place.bytes += inner.bytes;
      place.unused_bytes += inner.unused_bytes;
    }
    std::vector<Child>().swap(children);
    if (node.is<Dict>()) group_by_dots(place.children);
  }

  // The node itself, and whatever it reaches that has no place of its own: keys, parts, classes.
  void count_rest(Node& node, Place& place) {
    if (place.is_leaf && !counted_.insert(node)) return;
    for (Items pending{&node}; !pending.empty();) {
      Node& next = *pending.back();
      pending.pop_back();
      if (const auto* name = next.as<Name>()) outline_.names.insert(name->dotted());
      const auto share = shares_.find(next.as<Tensor>());
      if (share == shares_.end()) {
        outline_.other_bytes += own_bytes(next);
        place.bytes += own_bytes(next);
      } else {
        place.bytes += share->second.viewed + share->second.unused;
        place.unused_bytes += share->second.unused;
        shares_.erase(share);
      }
      for_each_edge(next, [&](Node* edge) {
        if (counted_.insert(*edge)) pending.push_back(edge);
      });
    }
  }

  Node& root_;
  Outline outline_;
  std::unordered_map<const Tensor*, Bytes> shares_;
  std::unordered_map<const Tensor*, const Tensor*> ties_;
  std::unordered_map<const void*, std::string> first_paths_;
  NodeSet shared_;  ///< Those that may have several places.
  NodeSet expanded_;
  NodeSet counted_;
  LeafCache leaves_;
  Budget budget_;
  int depth_ = 0;
};

void add_shares(const Place& place, const std::string& path, std::uint64_t smallest,
                std::vector<Share>& shares) {
  Share rest{path, &place, place.bytes, place.unused_bytes, false};
  for (const Place& child : place.children) {
    if (child.bytes < smallest || place.is_detail) continue;
    add_shares(child, join_path(path, child.label), smallest, shares);
    rest = {path, &place, rest.bytes - child.bytes, rest.unused_bytes - child.unused_bytes, true};
  }
  if (rest.bytes > 0) shares.push_back(std::move(rest));
}

}  // namespace

Outline outline_of(Node& root) { return Outliner(root).run(); }

std::vector<Share> largest_places(const Outline& outline) {
  constexpr std::uint64_t kParts = 50;
  std::vector<Share> shares;
  add_shares(outline.root, "", outline.root.bytes / kParts + 1, shares);
  // What is left of a place is often no more than its keys.
  std::erase_if(shares, [&](const Share& share) {
    return share.is_rest && share.bytes < outline.root.bytes / 2000;
  });
  std::ranges::stable_sort(shares, std::greater(), &Share::bytes);
  return shares;
}

}  // namespace tensorkeep
