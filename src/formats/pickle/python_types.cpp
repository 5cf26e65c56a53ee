#include "formats/pickle/python_types.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <regex>

#include <fmt/format.h>

#include "base/limits.hpp"
#include "formats/pickle/latin1.hpp"
#include "tensorkeep/error.hpp"
#include "value/budget.hpp"

namespace tensorkeep {
namespace {

std::string_view renamed(const std::map<std::string_view, std::string_view>& table,
                         std::string_view name) {
  const auto entry = table.find(name);
  return entry == table.end() ? name : entry->second;
}

// The arguments of _codecs.encode, bytes or bytearray, as bytes.
std::optional<std::string> bytes_from(const Items& args) {
  if (args.empty()) return "";
  if (const auto* bytes = args[0]->as<Bytes>(); bytes && args.size() == 1) return bytes->data;
  const auto* text = args[0]->as<Text>();
  if (text && text->python2 && args.size() == 1) return text->utf8;
  const auto* codec = args.size() == 2 ? args[1]->as<Text>() : nullptr;
  if (!text || !codec || (codec->utf8 != "latin1" && codec->utf8 != "latin-1")) return std::nullopt;
  return utf8_to_latin1(text->utf8);
}

// No arguments, or one list or tuple.
const Items* members_from(const Items& args) {
  if (args.empty()) return &args;
  return args.size() == 1 ? sequence_of(*args[0]) : nullptr;
}

// Python 2 passes an OrderedDict's items to its constructor.
std::optional<Pairs> pairs_from(const Items& args) {
  const Items* members = members_from(args);
  if (!members) return std::nullopt;
  Pairs pairs;
  for (const Node* member : *members) {
    const Items* pair = sequence_of(*member);
    if (!pair || pair->size() != 2) return std::nullopt;
    pairs.emplace_back((*pair)[0], (*pair)[1]);
  }
  return pairs;
}

// Protocols 0 and 1 make every instance with _reconstructor(cls, base, base's value). This gives
// it the form that later protocols have.
std::size_t simplify_instance(Object& object, Graph& graph) {
  const Items args = object.arguments();
  const Name* base = args.size() == 3 ? args[1]->as<Name>() : nullptr;
  if (!base || base->module != "builtins" || !args[0]->is<Name>()) return 0;
  Object instance{Construction::New, args[0], graph.add(Tuple{})};
  if (const auto* dict = args[2]->as<Dict>(); dict && base->qualname == "dict") {
    instance.pairs = dict->pairs;
  } else if (const auto* list = args[2]->as<List>(); list && base->qualname == "list") {
    instance.items = list->items;
  } else if (args[2]->is<Tuple>() && base->qualname == "tuple") {
    instance.args = args[2];  // As for a NamedTuple, the only common subclass.
  } else if (base->qualname != "object") {
    instance.args = graph.add(Tuple{{args[2]}});
  }
  object = std::move(instance);
  return kEntryCost * (object.items.size() + object.pairs.size());
}

// dill names the built-in types through a table of its own.
void simplify_dill_type(Node& node, std::string name, Graph& graph) {
  constexpr auto kTypes = std::to_array<std::string_view>(
      {"bool", "bytearray", "bytes", "complex", "dict", "float", "frozenset", "int", "list",
       "object", "range", "set", "slice", "str", "tuple", "type"});
  if (name == "SliceType") name = "slice";
  if (std::ranges::count(kTypes, name) > 0) node.set(Name{"builtins", name});
  if (name == "PartialType") node.set(Name{"functools", "partial"});
  if (name == "NoneType") {
    node.set(Object{.callee = graph.add(Name{"builtins", "type"}),
                    .args = graph.add(Tuple{{graph.add(None{})}})});
  }
}

// It saves a few values as the source that makes them.
void simplify_dill_source(Node& node, const std::string& source, Graph& graph) {
  static const std::regex kRange(R"(range\((-?\d{1,18}), (-?\d{1,18})(?:, (-?\d{1,18}))?\))");
  std::smatch numbers;
  if (source == "Ellipsis" || source == "NotImplemented") return node.set(Name{"builtins", source});
  if (!std::regex_match(source, numbers, kRange)) return;
  Tuple args;
  for (std::size_t i = 1; i < numbers.size(); ++i)
    args.items.push_back(graph.add(std::int64_t{numbers[i].matched ? std::stoll(numbers[i]) : 1}));
  node.set(
      Object{.callee = graph.add(Name{"builtins", "range"}), .args = graph.add(std::move(args))});
}

void simplify_dill_call(Node& node, Graph& graph) {
  constexpr std::size_t kLongest = 100;
  const std::string function = node.as<Object>()->callee_name()->qualname;
  const Items args = node.as<Object>()->arguments();
  if (args.size() == 1 && args[0]->is<Text>() && args[0]->as<Text>()->utf8.size() < kLongest) {
    if (function == "_load_type") simplify_dill_type(node, args[0]->as<Text>()->utf8, graph);
    if (function == "_eval_repr") simplify_dill_source(node, args[0]->as<Text>()->utf8, graph);
  }
  // (NumPy's own function, its arguments, the state, the attributes of a subclass)
  if (function == "_create_array" && args.size() == 4 && args[0]->is<Name>() &&
      args[1]->is<Tuple>() && args[3]->is<None>()) {
    node.set(Object{.callee = args[0], .args = args[1], .state = args[2]});
  }
}

}  // namespace

void check_name_length(std::string_view module, std::string_view qualname) {
  if (module.size() + qualname.size() <= limits::kNameBytes) return;
  throw FormatError(
      fmt::format("a class or function has a name of more than {} bytes, which is past the limit",
                  limits::kNameBytes));
}

Name python3_name(std::string_view module, std::string_view qualname) {
  check_name_length(module, qualname);
  // Python 3 writes these too, at protocol 2 and below.
  static const std::map<std::string_view, std::string_view> kModules{
      {"__builtin__", "builtins"},
      {"exceptions", "builtins"},
      {"copy_reg", "copyreg"},
      {"Queue", "queue"},
      {"cPickle", "pickle"},
      {"ConfigParser", "configparser"},
      {"torch.tensor", "torch._tensor"}};
  static const std::map<std::string_view, std::string_view> kBuiltins{
      {"xrange", "range"}, {"unicode", "str"}, {"long", "int"}};
  if (module == "UserDict" || module == "UserList" || module == "UserString") {
    return {"collections", std::string(module)};
  }
  if (module == "__builtin__") qualname = renamed(kBuiltins, qualname);
  return {std::string(renamed(kModules, module)), std::string(qualname)};
}

std::size_t simplify_python_type(Node& node, Graph& graph) {
  Object& object = *node.as<Object>();
  const Name* name = object.callee_name();
  if (!name || object.construction != Construction::Call || object.state) return 0;
  const Items& args = object.arguments();
  const auto builtin = [&](std::string_view qualname) { return name->is("builtins", qualname); };

  if (name->is("collections", "OrderedDict")) {
    if (auto pairs = pairs_from(args)) node.set(Dict{std::move(*pairs), true});
    return node.is<Dict>() ? kEntryCost * node.as<Dict>()->pairs.size() : 0;
  }
  if (name->is("_codecs", "encode") || builtin("bytes") || builtin("bytearray")) {
    if (auto bytes = bytes_from(args)) node.set(Bytes{std::move(*bytes), builtin("bytearray")});
    return node.is<Bytes>() ? node.as<Bytes>()->data.size() : 0;
  }
  if (builtin("set") || builtin("frozenset")) {
    const Items* members = members_from(args);
    if (members) node.set(Set{*members, builtin("frozenset")});
    return members ? kEntryCost * members->size() : 0;
  }
  if (builtin("getattr") && args.size() == 2 && args[0]->is<Name>() && args[1]->is<Text>()) {
    const Name& outer = *args[0]->as<Name>();
    node.set(python3_name(outer.module, outer.qualname + "." + args[1]->as<Text>()->utf8));
    return node.as<Name>()->qualname.size();
  }
  if (name->module == "dill._dill" || name->module == "dill.dill") {
    simplify_dill_call(node, graph);
    return 0;
  }
  return name->is("copyreg", "_reconstructor") ? simplify_instance(object, graph) : 0;
}

}  // namespace tensorkeep
