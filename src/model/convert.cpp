#include "tensorkeep/convert.hpp"

#include <algorithm>
#include <map>
#include <set>

#include <fmt/format.h>

#include "model/checkpoint.hpp"
#include "model/places.hpp"
#include "model/quantization.hpp"
#include "model/weights.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/text.hpp"
#include "value/compact.hpp"
#include "value/numbers.hpp"
#include "value/overflow.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

void strip_prefix(Graph& graph, const std::string& prefix) {
  auto* dict = graph.root()->as<Dict>();
  if (!dict)
    throw FormatError("it has no keys to strip a prefix from", Remedy::Action::TakeWeights);
  std::set<std::string> keys;
  bool is_used = false;
  for (auto& [key, value] : dict->pairs) {
    if (!key->is<Text>()) continue;
    if (key->as<Text>()->utf8.starts_with(prefix)) {
      key = graph.text(key->as<Text>()->utf8.substr(prefix.size()));
      is_used = true;
    }
    if (!keys.insert(key->as<Text>()->utf8).second) {
      throw FormatError(fmt::format("without the prefix, two of its keys would be {}",
                                    in_quotes(key->as<Text>()->utf8)));
    }
  }
  if (!is_used) {
    throw FormatError(fmt::format("none of its top-level keys starts with {}", in_quotes(prefix)),
                      Remedy::Action::TakeWeights);
  }

  // The versions of the submodules, by path. A path has no dot at its end.
  Node* versions = dict->attributes ? dict->attributes->as<Dict>()->find("_metadata") : nullptr;
  if (!versions || !versions->is<Dict>()) return;
  for (auto& [key, value] : versions->as<Dict>()->pairs) {
    const std::string path = key->is<Text>() ? key->as<Text>()->utf8 : "";
    if ((path + ".").starts_with(prefix))
      key = graph.text(path.substr(std::min(prefix.size(), path.size())));
  }
}

// Floats that are not weights, and that rounding would break.
NodeSet exact_tensors(Node& root) {
  const Items all = reachable({&root});
  Items roots = step_counters(all);
  for (Node* node : all) {
    const auto* tensor = node->as<Tensor>();
    if (tensor && (tensor->layout == Layout::Wrapper || tensor->layout == Layout::RawStorage ||
                   tensor->part("scheme")))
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
  if (conversion.weights) {
    graph = find_weights(*graph.root(), conversion.key);
  } else if (conversion.key) {
    Node* part = follow_path(*graph.root(), *conversion.key);
    if (!part) throw FormatError("it has nothing under the key " + in_quotes(*conversion.key));
    graph.set_root(part);
  }
  if (!conversion.strip_prefix.empty()) strip_prefix(graph, conversion.strip_prefix);
  if (!conversion.dtype) return {};
  if (has_arrays_for_weights(*graph.root())) {
    throw FormatError("its weights are NumPy arrays, and only tensors are cast",
                      Remedy::Action::TakeWeights);
  }

  const std::vector<NamedNode> kept =
      has_codes ? floats_to_keep(*graph.root(), conversion.key.value_or(""), *conversion.dtype)
                : std::vector<NamedNode>();
  cast_floats(*graph.root(), kept, *conversion.dtype, conversion.allow_overflow);
  ConversionReport report;
  for (const NamedNode& place : kept) report.kept_exact.push_back(place.path);
  return report;
}

}  // namespace tensorkeep
