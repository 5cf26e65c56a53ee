#include "formats/pickle/recycler.hpp"

#include "formats/pickle/look_ahead.hpp"

namespace tensorkeep {
namespace {

/// Whether a tensor's description has such values, and no hook of the reader keeps their addresses.
bool is_reusable(const Node& node) {
  return node.visit(Overloaded{
      [](std::int64_t) { return true; },
      [](const Tuple&) { return true; },
      [](const Text& text) { return !text.utf8.empty(); },
      [](const Dict& dict) { return dict.pairs.empty() && !dict.attributes; },
      [](const Tensor& tensor) { return !tensor.is_array(); },
      [](const auto&) { return false; },
  });
}

}  // namespace

void Recycler::release(Node& node, const Cursor& input) {
  constexpr std::size_t kWorthALook = 256;
  if (++releases_ == kWorthALook && input.access() == Access::Parallel)
    is_recalled_ = find_recalled(input);
  take(node, 0);
}

void Recycler::take(Node& node, int depth) {
  constexpr int kDeepest = 2;
  if (depth > kDeepest || shared_.contains(node) || !is_reusable(node)) return;
  if (const auto* tuple = node.as<Tuple>()) {
    for (Node* member : tuple->items) take(*member, depth + 1);
  }
  node.set(None{});
  spare_.push_back(&node);
}

}  // namespace tensorkeep
