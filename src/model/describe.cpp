#include "model/describe.hpp"

#include <algorithm>
#include <optional>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "tensorkeep/text.hpp"
#include "value/numbers.hpp"
#include "value/numpy.hpp"

namespace tensorkeep {
namespace {

constexpr std::size_t kMostSpelled = 8;

bool is_atom(const Node* node) {
  return !sequence_of(*node) && !node->is<Set>() && !node->is<Dict>() && !node->is<Object>() &&
         !node->is<Tensor>();
}

const Items* members_of(const Node& node) {
  return node.is<Set>() ? &node.as<Set>()->items : sequence_of(node);
}

bool is_short(const Node* node) {
  const Items* members = members_of(*node);
  return is_atom(node) ||
         (members && members->size() <= kMostSpelled && std::ranges::all_of(*members, is_atom));
}

std::string spell(const Items& items) {
  std::vector<std::string> words;
  for (const Node* item : items) words.push_back(describe(*item));
  return fmt::format("{}", fmt::join(words, ", "));
}

std::string spell(std::string_view kind, std::string_view brackets, const Items& items) {
  if (items.size() > kMostSpelled || !std::ranges::all_of(items, is_atom)) {
    return fmt::format("{}, {}", kind, count_of(items.size(), "item"));
  }
  return fmt::format("{}{}{}", brackets[0], spell(items), brackets[1]);
}

std::optional<std::string> describe_numpy(const Node& node) {
  if (const auto array = numpy_array(node); array && is_atom(array->data)) {
    return fmt::format("ndarray {} ({})", printable(numpy_code(*array->dtype).substr(0, 16)),
                       fmt::join(array->shape, ", "));
  }
  const Object& object = *node.as<Object>();
  const Items& args = object.arguments();
  if (!is_numpy(object.callee_name(), "scalar") || args.size() != 2 || !args[1]->is<Bytes>()) {
    return std::nullopt;
  }
  for (const auto& [code, dtype] : {std::pair{"f8", DType::Float64},
                                    {"f4", DType::Float32},
                                    {"i8", DType::Int64},
                                    {"i4", DType::Int32}}) {
    const std::string& data = args[1]->as<Bytes>()->data;
    if (numpy_code(*args[0]) != code || data.size() != info(dtype).size) continue;
    std::vector<double> number;
    decode(dtype, std::as_bytes(std::span(data)), number);
    return fmt::format("numpy.{}({})", info(dtype).name, number.front());
  }
  return "numpy scalar " + printable(numpy_code(*args[0]).substr(0, 16));
}

bool is_short_call(const Object& object) {
  return object.callee_name() && !object.state && !object.kwargs && object.items.empty() &&
         object.pairs.empty() && object.arguments().size() <= kMostSpelled &&
         std::ranges::all_of(object.arguments(), is_short);
}

std::string describe_object(const Node& node, const Object& object) {
  if (auto text = describe_numpy(node)) return std::move(*text);
  if (!object.callee_name()) return "object";
  const std::string name = printable(object.callee_name()->dotted());
  return is_short_call(object) ? fmt::format("{}({})", name, spell(object.arguments())) : name;
}

std::string describe_tensor(const Tensor& tensor) {
  std::string text = fmt::format("{}  {}  {}", dtype_and_shape(tensor),
                                 tensor.is_array() ? "NumPy" : printable(tensor.device),
                                 human_bytes(tensor.nbytes()));
  if (tensor.layout != Layout::Strided) text += fmt::format("  {}", name_of(tensor.layout));
  if (tensor.type) text += "  " + printable(tensor.type->as<Name>()->dotted());
  return text;
}

}  // namespace

bool is_leaf(const Node& node) {
  if (const Items* members = members_of(node)) return std::ranges::all_of(*members, is_atom);
  if (const auto* dict = node.as<Dict>()) return dict->pairs.empty();
  if (const auto* object = node.as<Object>()) return is_short_call(*object) || describe_numpy(node);
  return is_atom(&node);
}

bool LeafCache::is_leaf(const Node& node) {
  if (known_.insert(node) && tensorkeep::is_leaf(node)) leaves_.insert(node);
  return leaves_.contains(node);
}

std::string dtype_and_shape(const Tensor& tensor) {
  return fmt::format("{} {}", printable(dtype_name(tensor)), tensor.shape);
}

std::string describe(const Node& node) {
  return node.visit(Overloaded{
      [](None) { return std::string("None"); },
      [](bool value) { return std::string(value ? "True" : "False"); },
      [](std::int64_t value) { return std::to_string(value); },
      [](double value) {
        const std::string text = fmt::format("{}", value);
        return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
      },
      [](const BigInt& value) { return "int, " + count_of(value.bytes.size(), "byte"); },
      [](const Text& value) { return in_quotes(value.utf8); },
      [](const Bytes& value) { return "bytes, " + human_bytes(value.data.size()); },
      [](const List& value) { return spell("list", "[]", value.items); },
      [](const Tuple& value) { return spell("tuple", "()", value.items); },
      [](const Set& value) { return spell("set", "{}", value.items); },
      [](const Dict& value) { return "dict, " + count_of(value.pairs.size(), "item"); },
      [](const Name& value) { return printable(value.dotted()); },
      [](const Tensor& value) { return describe_tensor(value); },
      [&](const Object& value) { return describe_object(node, value); },
  });
}

}  // namespace tensorkeep
