#include "tensorkeep/convert.hpp"

#include <algorithm>
#include <map>

#include <fmt/format.h>

#include "model/checkpoint.hpp"
#include "model/places.hpp"
#include "model/quantization.hpp"
#include "model/selector.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/text.hpp"
#include "value/compact.hpp"
#include "value/numbers.hpp"
#include "value/numpy.hpp"
#include "value/overflow.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

// Floats that are not weights, and that rounding would break.
NodeSet exact_tensors(Node& root) {
  const Items all = reachable({&root});
  Items roots = step_counters(all);
  // Beside tensors, NumPy's arrays are metrics and settings.
  const bool has_tensors = !without_arrays(storages_of(root)).empty();
  for (Node* node : all) {
    const auto* tensor = node->as<Tensor>();
    if (tensor && ((tensor->is_array() && has_tensors) || tensor->layout == Layout::Wrapper ||
                   tensor->layout == Layout::RawStorage || tensor->part("scheme")))
      roots.push_back(node);
  }
  NodeSet exact;
  for (const Node* node : reachable(roots)) exact.insert(*node);
  return exact;
}

/// `kept` are to stay as they are, besides the exact_tensors().
void cast_floats(Node& root, const std::vector<NamedNode>& kept, DType dtype, bool allow_overflow) {
  compact(root);
  NodeSet exact = exact_tensors(root);
  for (const NamedNode& place : kept) exact.insert(*place.node);
  // Offsets and strides count elements, so views of one storage stay views of its cast.
  std::map<std::pair<StoragePtr, DType>, StoragePtr> casts;
  ScratchMap<const Node*, std::string> names;
  for (const auto& [path, node] : named_tensors(root)) names.try_emplace(node, in_quotes(path));
  for (Node* node : reachable({&root})) {
    auto* tensor = node->as<Tensor>();
    if (!tensor || !is_castable(tensor->dtype) || exact.contains(*node)) continue;
    if (tensor->storage) {
      StoragePtr& converted = casts[{tensor->storage, tensor->dtype}];
      if (!converted) {
        const StoragePtr values =
            allow_overflow ? tensor->storage
                           : refuse_overflow(tensor->storage, tensor->dtype, dtype,
                                             names.contains(node) ? names[node] : "a tensor",
                                             Remedy::Action::AllowOverflow);
        converted = cast(values, tensor->dtype, dtype);
      }
      tensor->storage = converted;
    }
    tensor->dtype = dtype;
    if (!code_of_dtype(dtype)) tensor->array = ArrayKind::None;
  }
}

/// The codes and scales of a quantized value that a cast would change.
std::vector<NamedNode> floats_to_keep(Node& root, const std::string& key, DType dtype) {
  std::vector<NamedNode> places = places_of(root);
  for (NamedNode& place : places) place.path = join_path(key, place.path);
  std::vector<NamedNode> kept = codes_and_scales(places);
  std::erase_if(kept, [&](const NamedNode& place) {
    const DType own = place.node->as<Tensor>()->dtype;
    return own == dtype || !is_castable(own);
  });
  return kept;
}

}  // namespace

ConversionReport convert(Graph& graph, const Conversion& conversion) {
  // Before a key leaves the scales behind.
  const bool has_codes = conversion.dtype && is_quantized(places_of(*graph.root()));
  Node* part = follow_path(*graph.root(), conversion.key.value_or(""));
  if (conversion.weights || !part) {
    graph = find_weights(*graph.root(), conversion.key);
  } else {
    graph.set_root(part);
  }
  ConversionReport report{.skipped = select(graph, conversion.selection)};
  if (!conversion.strip_prefix.empty()) select(graph, {.rename = {{conversion.strip_prefix, ""}}});
  if (!conversion.dtype) return report;

  const std::vector<NamedNode> kept =
      has_codes ? floats_to_keep(*graph.root(), conversion.key.value_or(""), *conversion.dtype)
                : std::vector<NamedNode>();
  cast_floats(*graph.root(), kept, *conversion.dtype, conversion.allow_overflow);
  for (const NamedNode& place : kept) report.kept_exact.push_back(place.path);
  return report;
}

}  // namespace tensorkeep
