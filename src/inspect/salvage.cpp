#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "io/mover.hpp"
#include "tensorkeep/inspect.hpp"
#include "value/budget.hpp"
#include "value/expansion.hpp"
#include "value/paths.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

/// A truncated file may claim any size, so this comes before any plan to read all of it.
bool has_last_byte(const Storage& storage) {
  if (storage.size() == 0) return true;
  try {
    std::array<std::byte, 1> last{};
    storage.read(storage.size() - 1, last);
    return true;
  } catch (const CorruptError&) {
    return false;
  }
}

std::vector<bool> are_whole(const std::vector<StoragePtr>& storages) {
  std::vector<bool> whole;
  std::vector<Transfer> transfers;
  for (const StoragePtr& storage : storages) {
    whole.push_back(has_last_byte(*storage));
    transfers.push_back({whole.back() ? storage : own({})});
  }
  const std::vector<std::string> failures = try_transfers(transfers);
  for (std::size_t i = 0; i < whole.size(); ++i) whole[i] = whole[i] && failures[i].empty();
  return whole;
}

/// Of the views of a damaged storage, those that lie clear of the damage are whole all the same.
NodeSet find_damaged_views(Node& root) {
  const std::vector<StorageUse> uses = storages_of(root);
  std::vector<StoragePtr> storages;
  for (const StorageUse& use : uses) storages.push_back(use.storage);
  const std::vector<bool> is_storage_whole = are_whole(storages);

  Items suspects;
  std::vector<StoragePtr> extents;
  for (std::size_t i = 0; i < uses.size(); ++i) {
    if (is_storage_whole[i]) continue;
    for (Node* node : uses[i].tensors) {
      const Tensor& view = *node->as<Tensor>();
      suspects.push_back(node);
      extents.push_back(
          view.extent() == 0
              ? own({})
              : slice(view.storage, view.offset * info(view.dtype).size, view.extent()));
    }
  }
  NodeSet damaged;
  const std::vector<bool> is_view_whole = are_whole(extents);
  for (std::size_t i = 0; i < suspects.size(); ++i) {
    if (!is_view_whole[i]) damaged.insert(*suspects[i]);
  }
  return damaged;
}

/// A tensor is lost with any of its parts, and a wrapper with any of those that it wraps.
void add_composites(const Items& nodes, NodeSet& lost, Budget& budget) {
  for (Node* node : std::views::reverse(nodes)) {
    const auto* tensor = node->as<Tensor>();
    if (!tensor) continue;
    for (const auto& [name, part] : tensor->parts) {
      if (lost.contains(*part)) lost.insert(*node);
    }
    if (tensor->layout != Layout::Wrapper) continue;
    for (const Child& child : children_of(*node)) {
      budget.spend_on_path({});
      if (lost.contains(*child.node)) lost.insert(*node);
    }
  }
}

void unlink(Graph& graph, const Items& nodes, const NodeSet& lost) {
  const auto has_lost_side = [&](const auto& pair) {
    return lost.contains(*pair.first) || lost.contains(*pair.second);
  };
  for (Node* node : nodes) {
    if (auto* dict = node->as<Dict>()) std::erase_if(dict->pairs, has_lost_side);
    if (auto* object = node->as<Object>()) std::erase_if(object->pairs, has_lost_side);
  }
  for (Node& node : graph.nodes()) {
    if (lost.contains(node)) node.set(None{});
  }
}

}  // namespace

void drop_damaged_tensors(File& file) {
  Node& root = file.root();
  const Items nodes = reachable({&root});
  const std::vector<NamedNode> before = named_tensors(root);
  Budget budget({&root});
  NodeSet lost = find_damaged_views(root);
  add_composites(nodes, lost, budget);
  if (lost.contains(root)) throw CorruptError("nothing can be salvaged: its one tensor is damaged");

  const auto is_lost_storage = [&](const Node* node) {
    return lost.contains(*node) && node->as<Tensor>()->layout == Layout::RawStorage;
  };
  for (const Node* node : nodes | std::views::filter(is_lost_storage))
    file.lost.push_back(describe_place(root, *node));
  unlink(file.graph, nodes, lost);
  NodeSet kept;
  for (const Node* node : reachable({&root})) kept.insert(*node);
  for (const auto& [path, node] : before) {
    if (lost.contains(*node) || !kept.contains(*node)) file.lost.push_back(path);
  }
  std::set<std::string> seen;
  std::erase_if(file.lost, [&](const std::string& path) { return !seen.insert(path).second; });
  // So that no view that is left has the damage inside its storage.
  compact(root);
  file.unused.clear();
}

}  // namespace tensorkeep
