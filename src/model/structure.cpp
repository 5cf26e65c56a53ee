#include "model/structure.hpp"

#include <map>
#include <tuple>
#include <unordered_map>

#include <fmt/format.h>

#include "tensorkeep/error.hpp"
#include "tensorkeep/text.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

bool is_plain_view(const Tensor* tensor) {
  return tensor && tensor->layout == Layout::Strided && tensor->storage && tensor->parts.empty() &&
         !tensor->conjugated && !tensor->negated;
}

auto view_of(const Tensor& tensor) {
  return std::tuple(tensor.storage.get(), tensor.offset, tensor.dtype, tensor.shape,
                    tensor.strides);
}

// Both take (metaclass, name, bases, {"__module__": module}, ...).
bool makes_class(const Name& maker) {
  return (maker.module.starts_with("cloudpickle") && maker.qualname == "_make_skeleton_class") ||
         maker.is("dill._dill", "_create_type");
}

std::optional<Name> name_of_pickled_class(const Node& node) {
  const auto* object = node.as<Object>();
  const Name* maker = object ? object->callee_name() : nullptr;
  if (!maker) return std::nullopt;
  const Items& args = object->arguments();
  const auto named = [&](std::size_t module, std::size_t name) -> std::optional<Name> {
    if (args.size() <= module || !args[module]->is<Text>() || !args[name]->is<Text>())
      return std::nullopt;
    return Name{args[module]->as<Text>()->utf8, args[name]->as<Text>()->utf8};
  };
  if (maker->is("dill._dill", "_create_namedtuple")) return named(2, 0);
  if (maker->module.starts_with("cloudpickle") && maker->qualname == "_make_skeleton_enum")
    return named(4, 2);
  if (!makes_class(*maker)) return std::nullopt;
  if (args.size() < 4 || !args[1]->is<Text>() || !args[3]->is<Dict>()) return std::nullopt;
  const Node* module = args[3]->as<Dict>()->find("__module__");
  return Name{module && module->is<Text>() ? module->as<Text>()->utf8 : "__main__",
              args[1]->as<Text>()->utf8};
}

}  // namespace

Node* hollow_out(Graph& graph, Node& module, const Dict& weights) {
  std::map<decltype(view_of({})), Node*> keys;
  for (const auto& [key, value] : weights.pairs) {
    if (is_plain_view(value->as<Tensor>())) keys.try_emplace(view_of(*value->as<Tensor>()), key);
  }
  List holes;
  for (Node* node : reachable({&module})) {
    auto* tensor = node->as<Tensor>();
    const auto found = is_plain_view(tensor) ? keys.find(view_of(*tensor)) : keys.end();
    if (found == keys.end()) continue;
    tensor->storage = nullptr;
    tensor->offset = 0;
    tensor->device = "meta";
    holes.items.push_back(graph.add(Tuple{{found->second, node}}));
  }
  return graph.add(std::move(holes));
}

void fill_holes(const Items& holes, const Dict& weights) {
  std::unordered_map<std::string_view, const Tensor*> by_key;
  for (const auto& [key, value] : weights.pairs) {
    if (const auto* text = key->as<Text>()) by_key[text->utf8] = value->as<Tensor>();
  }
  for (const Node* entry : holes) {
    const Items* pair = sequence_of(*entry);
    if (!pair || pair->size() != 2 || !pair->front()->is<Text>() || !pair->back()->is<Tensor>()) {
      throw CorruptError("its list of weights is malformed");
    }
    const std::string& key = pair->front()->as<Text>()->utf8;
    Tensor& hole = *pair->back()->as<Tensor>();
    const Tensor* weight = by_key[key];
    if (!is_plain_view(weight) || hole.layout != Layout::Strided || !hole.parts.empty() ||
        weight->shape != hole.shape) {
      throw CorruptError(
          fmt::format("the weight {} is missing from its state dict, or has another shape there",
                      in_quotes(key)));
    }
    hole.dtype = weight->dtype;
    hole.strides = weight->strides;
    hole.offset = weight->offset;
    hole.storage = weight->storage;
    hole.device = weight->device;
  }
}

std::optional<Graph> with_classes_by_name(Graph& graph) {
  bool has_any = false;
  for (Node& node : graph.nodes()) {
    std::optional<Name> name = name_of_pickled_class(node);
    has_any |= name.has_value();
    if (name) node.set(std::move(*name));
  }
  if (!has_any) return std::nullopt;
  // The copy leaves out the classes' code, which nothing reaches any more.
  Graph result;
  result.set_root(Copier(result).copy(*graph.root()));
  return result;
}

}  // namespace tensorkeep
