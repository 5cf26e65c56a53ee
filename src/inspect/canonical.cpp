#include "inspect/canonical.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "value/budget.hpp"
#include "value/numbers.hpp"
#include "value/numpy.hpp"
#include "value/paths.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

/// Modules that have moved, by the start of their name.
constexpr auto kMoves = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"numpy.core.", "numpy._core."},
    {"pathlib._local", "pathlib"},
});

void follow_moves(Name& name) {
  for (const auto& [from, to] : kMoves) {
    if (name.module.starts_with(from)) name.module.replace(0, from.size(), to);
  }
  if (is_numpy(&name, "recarray")) name.module = "numpy";
  if (name.is("numpy", "bool_")) name.qualname = "bool";
}

Node* item_of(const Node* sequence, std::size_t index) {
  const Items* items = sequence ? sequence_of(*sequence) : nullptr;
  return items && index < items->size() ? (*items)[index] : nullptr;
}

bool makes_generator(const Name* callee) {
  return is_numpy(callee, "__randomstate_ctor") || is_numpy(callee, "__generator_ctor") ||
         is_numpy(callee, "__bit_generator_ctor");
}

bool is_unused_bookkeeping(const std::pair<Node*, Node*>& attribute) {
  const auto& [key, value] = attribute;
  const std::string_view name = key->is<Text>() ? key->as<Text>()->utf8 : std::string_view();
  if (name == "_backend") return true;
  const bool is_empty = value->is<None>() ||
                        (value->is<Dict>() && value->as<Dict>()->pairs.empty()) ||
                        (value->is<Set>() && value->as<Set>()->items.empty());
  return is_empty && name.starts_with('_') &&
         (name.find("_hook") != std::string_view::npos || name == "_non_persistent_buffers_set");
}

class Respeller {
 public:
  explicit Respeller(Graph& graph) : graph_(graph), budget_({graph.root()}) {}

  void run() {
    const Items nodes = reachable({graph_.root()});
    for (Node* node : nodes) {
      if (auto* name = node->as<Name>()) follow_moves(*name);
    }
    // Arrays and generators come first, because they are read from parts that change next.
    for (Node* node : nodes) {
      if (const std::optional<NumpyArray> array = numpy_array(*node)) respell_array(*node, *array);
    }
    for (Node* node : nodes) {
      if (auto* object = node->as<Object>()) respell(*object);
      if (module_attributes(*node)) respell_module(*node);
    }
  }

 private:
  void respell(Object& object) {
    const Name* callee = object.callee_name();
    if (is_numpy(callee, "dtype")) respell_dtype(object);
    if (is_numpy(callee, "scalar") && object.arguments().size() == 2) {
      object.args = tuple({object.arguments()[0], as_bytes(object.arguments()[1])});
    }
    if (makes_generator(callee)) respell_generator(object);
    if (callee && callee->is("array", "_array_reconstructor")) respell_standard_array(object);
  }

  // From protocol 3 on, array(code, numbers) is spelled (array, code, machine format, bytes).
  void respell_standard_array(Object& object) {
    using enum DType;
    // By half of the format's number. The odd ones from 3 on are big-endian.
    constexpr std::array kFormats{UInt8,  UInt16, Int16,   UInt32, Int32,
                                  UInt64, Int64,  Float32, Float64};
    const Items args = object.arguments();
    const auto* format = args.size() == 4 ? args[2]->as<std::int64_t>() : nullptr;
    if (!format || !args[3]->is<Bytes>() || *format < 0 || *format > 16 ||
        (*format > 1 && *format % 2 == 1))
      return;
    const DType dtype = *format == 1 ? Int8 : kFormats[*format / 2];
    const std::string& bytes = args[3]->as<Bytes>()->data;
    budget_.spend(kEntryCost * (bytes.size() / info(dtype).size), "comparing its arrays");
    std::vector<double> values;
    decode(dtype, std::as_bytes(std::span(bytes)), values);
    const bool is_float = info(dtype).category == Category::Float;
    if (!is_float && std::ranges::any_of(values, [](double v) { return std::abs(v) >= 0x1p53; }))
      return;
    List numbers;
    for (const double value : values) {
      numbers.items.push_back(is_float ? graph_.add(value)
                                       : graph_.add(static_cast<std::int64_t>(value)));
    }
    object.callee = args[0];
    object.args = tuple({args[1], graph_.add(std::move(numbers))});
  }

  // torch has added tables of hooks and settings over the years, and adds them to an old module as
  // it loads it.
  void respell_module(Node& node) {
    const Object& object = *node.as<Object>();
    if (!object.state || !respelled_.insert(*object.state)) return;
    Dict& attributes = *object.state->as<Dict>();
    std::erase_if(attributes.pairs, is_unused_bookkeeping);
    const std::string_view module =
        object.callee_name() ? object.callee_name()->module : std::string_view();
    const auto set_default = [&](std::string_view name, const auto& value) {
      if (!attributes.find(name))
        attributes.pairs.emplace_back(graph_.text(name), graph_.add(value));
    };
    if (module == "torch.nn.modules.conv") set_default("padding_mode", Text{"zeros"});
    if (module == "torch.nn.modules.rnn") set_default("proj_size", std::int64_t{0});
  }

  void respell_array(Node& node, const NumpyArray& array) {
    budget_.spend(long_length(*array.data) / kArrayDiscount, "comparing its NumPy arrays");
    if (const std::optional<DType> dtype = tensor_dtype(array)) {
      Tensor tensor = view_as_tensor(array, *dtype);
      tensor.array = ArrayKind::Numpy2;
      return node.set(std::move(tensor));
    }
    const bool is_fortran =
        !array.data->is<List>() && array.strides != contiguous_strides(array.shape);
    Items shape;
    for (const std::int64_t size : array.shape) shape.push_back(graph_.add(size));
    Node* state =
        tuple({tuple(std::move(shape)), array.dtype, graph_.add(is_fortran), as_bytes(array.data)});
    node.set(Object{
        .callee = graph_.add(Name{"numpy", "_reconstruct"}), .args = tuple({}), .state = state});
  }

  // The state is (version, byte order, subarray, names, fields, size, alignment, flags, metadata).
  // The alignment and flags follow from the rest, and NumPy has spelled them in several ways.
  void respell_dtype(Object& object) {
    constexpr std::size_t kMetadata = 8;
    if (object.arguments().empty() || !item_of(object.state, 5)) return;
    Items state(sequence_of(*object.state)->begin(), sequence_of(*object.state)->begin() + 6);
    state[0] = graph_.add(None{});
    // That of a time is (the user's metadata, unit).
    Node* metadata = item_of(object.state, kMetadata);
    Node* unit = item_of(metadata, 1);
    if (metadata) state.push_back(unit ? unit : metadata);
    object.args = tuple({object.arguments().front()});
    object.state = tuple(std::move(state));
  }

  // NumPy 1 gives a generator the state of its engine. NumPy 2 gives it the engine, whose state is
  // (that state, the SeedSequence). The sequence matters only once it has been used to spawn.
  void respell_generator(Object& object) {
    const Node* engine = item_of(object.args, 0);
    if (!object.state && engine && engine->is<Object>()) object.state = engine->as<Object>()->state;
    Node* fields = item_of(object.state, 0);
    if (fields && fields->is<Dict>() && !has_spawned(item_of(object.state, 1)))
      object.state = fields;
    object.args = tuple({});
  }

  static bool has_spawned(const Node* seed_sequence) {
    const auto* object = seed_sequence ? seed_sequence->as<Object>() : nullptr;
    if (!object) return false;
    const Node* children = item_of(object->state ? object->state : item_of(object->args, 2), 1);
    return children && children->is<std::int64_t>() && *children->as<std::int64_t>() > 0;
  }

  // Python 2 has text for bytes, and protocol 5 a bytearray for those of a writable array.
  Node* as_bytes(Node* data) {
    const auto* text = data->as<Text>();
    const auto* bytes = data->as<Bytes>();
    if (!(text && text->python2) && !(bytes && bytes->is_mutable)) return data;
    Node*& immutable = immutable_[data];
    if (!immutable) immutable = graph_.add(Bytes{text ? text->utf8 : bytes->data});
    return immutable;
  }

  Node* tuple(Items items) { return graph_.add(Tuple{std::move(items)}); }

  Graph& graph_;
  Budget budget_;
  NodeSet respelled_;
  ScratchMap<const Node*, Node*> immutable_;
};

}  // namespace

Graph canonical_form(const Node& root) {
  Graph graph;
  graph.set_root(Copier(graph).copy(root));
  Respeller(graph).run();
  return graph;
}

bool has_other_spellings(Node& root) {
  return std::ranges::any_of(reachable_but_scalars({&root}),
                             [](const Node* node) { return node->is<Name>(); });
}

}  // namespace tensorkeep
