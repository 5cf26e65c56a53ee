#include "model/places.hpp"

#include <unordered_set>

#include "base/depth_guard.hpp"
#include "model/describe.hpp"
#include "value/budget.hpp"
#include "value/order.hpp"

namespace tensorkeep {
namespace {

class PlaceLister {
 public:
  explicit PlaceLister(Node& root) : root_(root), budget_({&root}) {}

  std::vector<NamedNode> list() {
    visit(root_, "");
    make_paths_unique(found_);
    return std::move(found_);
  }

 private:
  void visit(Node& node, const std::string& path) {
    const DepthGuard guard(depth_);
    budget_.spend_on_path(path);
    const bool is_plain = leaves_.is_leaf(node);
    if (is_plain || node.is<Tensor>() || node.is<Object>()) found_.push_back({path, &node});
    if (is_plain || !ancestors_.insert(&node).second) return;

    std::vector<Child> children = children_of(node);
    if (const auto* set = node.as<Set>()) {
      const Items members = sorted_by_content(set->items);
      for (std::size_t i = 0; i < members.size(); ++i) children[i].node = members[i];
    } else if (const auto* tensor = node.as<Tensor>()) {
      // A jagged tensor's attributes repeat its parts.
      if (tensor->layout == Layout::Jagged) children.clear();
      for (const auto& [name, part] : tensor->parts) children.push_back({name, part, Role::Member});
    }
    for (const Child& child : children) {
      if (child.role == Role::Attribute && child.label == "_metadata") continue;
      visit(*child.node, join_path(path, child.label));
    }
    ancestors_.erase(&node);
  }

  Node& root_;
  std::vector<NamedNode> found_;
  std::unordered_set<const Node*> ancestors_;
  LeafCache leaves_;
  Budget budget_;
  int depth_ = 0;
};

}  // namespace

std::vector<NamedNode> places_of(Node& root) { return PlaceLister(root).list(); }

}  // namespace tensorkeep
