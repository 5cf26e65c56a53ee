#pragma once

#include <optional>
#include <vector>

#include "io/cursor.hpp"
#include "value/walk.hpp"

namespace tensorkeep {

/// Reuses the nodes that only served to describe a tensor. A pickle has ten of them for each, which
/// would be most of the memory of a file of many small tensors.
///
/// A value that was popped off the stack has one parent unless the pickle refers to it again.
/// Python stores nearly every value in the memo, so one look ahead finds those that are ever
/// recalled.
class Recycler {
 public:
  explicit Recycler(Graph& graph) : graph_(graph) {}

  template <class T>
  Node* add(T value) {
    // Objects keep the order of their ids, by which the audit goes.
    if (spare_.empty() || std::is_same_v<T, Object>) return graph_.add(std::move(value));
    Node* node = spare_.back();
    spare_.pop_back();
    node->set(std::move(value));
    return node;
  }

  /// The node may get a second parent.
  void note_shared(const Node& node) { shared_.insert(node); }

  bool may_be_recalled(std::uint64_t index) const {
    return !is_recalled_ || (index < is_recalled_->size() && (*is_recalled_)[index]);
  }

  /// Takes back a value that nothing refers to any more, and what it holds, unless that is shared.
  /// `input` is between two instructions.
  void release(Node& node, const Cursor& input);

 private:
  void take(Node& node, int depth);

  Graph& graph_;
  Items spare_;
  NodeSet shared_;
  std::size_t releases_ = 0;
  std::optional<std::vector<bool>> is_recalled_;  ///< By index, once it is known.
};

}  // namespace tensorkeep
