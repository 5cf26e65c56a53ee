#include "value/compact.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <unordered_set>

#include "base/scratch.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

std::uint64_t first_byte(const Tensor* tensor) { return tensor->offset * info(tensor->dtype).size; }

// Keeps the order of the dimensions in memory, and keeps broadcast ones broadcast.
void close_gaps(Tensor& tensor) {
  Tensor distinct = tensor;
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    if (tensor.strides[dim] == 0) distinct.shape[dim] = 1;
  }
  // One that takes as much room as a dense copy keeps its strides, whatever they are.
  const std::uint64_t span_of_elements = tensor.extent() / info(tensor.dtype).size;
  if (distinct.numel() >= span_of_elements || tensor.numel() == span_of_elements) return;

  std::vector<std::size_t> inner_first(tensor.shape.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  std::ranges::stable_sort(inner_first, {}, [&](std::size_t dim) { return tensor.strides[dim]; });
  std::int64_t span = 1;
  for (const std::size_t dim : inner_first) {
    if (tensor.strides[dim] != 0) tensor.strides[dim] = span;
    span *= distinct.shape[dim];
  }
  tensor.storage = gather(distinct, tensor.strides);
  tensor.offset = 0;
}

void share_range(std::span<Tensor*> tensors, std::uint64_t begin, std::uint64_t end) {
  // Offsets count elements, so the range must start at a whole element of every dtype.
  for (const Tensor* tensor : tensors) begin -= begin % info(tensor->dtype).size;
  const StoragePtr shared = slice(tensors.front()->storage, begin, end - begin);
  for (Tensor* tensor : tensors) {
    tensor->storage = shared;
    tensor->offset -= static_cast<std::int64_t>(begin / info(tensor->dtype).size);
  }
}

void compact_views(const Items& nodes) {
  std::vector<Tensor*> views;
  for (Node* node : nodes) {
    Tensor& tensor = *node->as<Tensor>();
    // torch pads the rows of packed tensors, so their shape does not say where they end.
    if (info(tensor.dtype).packing > 1) return;
    if (tensor.numel() > 0) {
      views.push_back(&tensor);
    } else {
      tensor.storage = own({});
      tensor.offset = 0;
    }
  }
  std::ranges::sort(views, {}, first_byte);
  for (auto first = views.begin(); first != views.end();) {
    const std::uint64_t begin = first_byte(*first);
    std::uint64_t end = begin + (*first)->extent();
    auto last = first + 1;
    for (; last != views.end() && first_byte(*last) < end; ++last) {
      end = std::max(end, first_byte(*last) + (*last)->extent());
    }
    share_range({first, last}, begin, end);
    if (last == first + 1 && !(*first)->is_dense()) close_gaps(**first);
    first = last;
  }
}

/// The buffers of RNNs. cuDNN copies an RNN's weights at every call unless they lie in just that
/// one.
std::unordered_set<const Storage*> flat_buffers(Node& root) {
  std::unordered_set<const Storage*> buffers;
  for (const Node* node : reachable_but_scalars({&root})) {
    const auto* object = node->as<Object>();
    const Dict* state = object && object->state ? object->state->as<Dict>() : nullptr;
    const Node* weights = state ? state->find("_flat_weights") : nullptr;
    if (!weights || !weights->is<List>()) continue;
    ScratchMap<const Storage*, std::uint64_t> used;
    for (const Node* weight : weights->as<List>()->items) {
      const auto* tensor = weight->as<Tensor>();
      if (tensor && tensor->storage) used[tensor->storage.get()] += tensor->extent();
    }
    // It has room for biases even if there are none, but is never a whole model's.
    for (const auto& [storage, bytes] : used) {
      if (storage->size() <= 3 * bytes) buffers.insert(storage);
    }
  }
  return buffers;
}

}  // namespace

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.dtype == b.dtype && a.offset == b.offset && a.shape == b.shape &&
         a.strides == b.strides && a.conjugated == b.conjugated && a.negated == b.negated;
}

bool is_bare(const Tensor& tensor) {
  return tensor.layout == Layout::Strided && tensor.parts.empty() && !tensor.conjugated &&
         !tensor.negated && !tensor.requires_grad && !tensor.is_parameter && !tensor.type &&
         !tensor.attributes && !tensor.is_array();
}

std::vector<StorageUse> storages_of(Node& root) {
  std::vector<StorageUse> uses;
  ScratchMap<const Storage*, std::size_t> index;
  const Items nodes = reachable_but_scalars({&root});
  index.reserve(nodes.size());
  for (Node* node : nodes) {
    const auto* tensor = node->as<Tensor>();
    if (!tensor || !tensor->storage) continue;
    const auto [entry, is_new] = index.try_emplace(tensor->storage.get(), uses.size());
    if (is_new) uses.push_back({tensor->storage, {}});
    uses[entry->second].tensors.push_back(node);
  }
  return uses;
}

std::vector<StorageUse> without_arrays(std::vector<StorageUse> uses) {
  std::erase_if(
      uses, [](const StorageUse& use) { return use.tensors.front()->as<Tensor>()->is_array(); });
  return uses;
}

bool is_whole_buffer(const StorageUse& use) {
  const Tensor& tensor = *use.tensors.front()->as<Tensor>();
  return use.tensors.size() == 1 && tensor.layout == Layout::Strided && tensor.parts.empty() &&
         tensor.offset == 0 && tensor.is_dense() && tensor.extent() == use.storage->size();
}

std::vector<StorageUse> compact(Node& root) {
  std::vector<StorageUse> uses = storages_of(root);
  if (std::ranges::all_of(uses, is_whole_buffer)) return uses;
  const std::unordered_set<const Storage*> kept = flat_buffers(root);
  for (const StorageUse& use : uses) {
    if (!is_whole_buffer(use) && !kept.contains(use.storage.get())) compact_views(use.tensors);
  }
  return storages_of(root);
}

}  // namespace tensorkeep
