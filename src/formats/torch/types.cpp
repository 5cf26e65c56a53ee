#include "formats/torch/types.hpp"

#include <array>
#include <map>

#include <fmt/format.h>

#include "base/limits.hpp"
#include "formats/registry.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/text.hpp"
#include "value/compact.hpp"
#include "value/numpy.hpp"

namespace tensorkeep {
namespace {

constexpr auto kStorageClasses = std::to_array<std::pair<DType, std::string_view>>({
    {DType::Float32, "FloatStorage"},
    {DType::BFloat16, "BFloat16Storage"},
    {DType::Float16, "HalfStorage"},
    {DType::Int64, "LongStorage"},
    {DType::Float64, "DoubleStorage"},
    {DType::Int32, "IntStorage"},
    {DType::Int16, "ShortStorage"},
    {DType::Int8, "CharStorage"},
    {DType::UInt8, "ByteStorage"},
    {DType::Bool, "BoolStorage"},
    {DType::Complex64, "ComplexFloatStorage"},
    {DType::Complex128, "ComplexDoubleStorage"},
    {DType::QInt8, "QInt8Storage"},
    {DType::QUInt8, "QUInt8Storage"},
    {DType::QInt32, "QInt32Storage"},
    {DType::QUInt4x2, "QUInt4x2Storage"},
    {DType::QUInt2x4, "QUInt2x4Storage"},
});

/// The arguments of a call that rebuilds a tensor, each checked as it is taken.
class Arguments {
 public:
  Arguments(const Items& items, const Name& function, Graph& graph)
      : items_(items), function_(function), graph_(graph) {}

  [[noreturn]] void malformed() const {
    throw CorruptError(fmt::format("the pickle is damaged: the arguments of {} describe no tensor",
                                   in_quotes(function_.dotted())));
  }

  Graph& graph() const { return graph_; }
  std::size_t size() const { return items_.size(); }
  bool has(std::size_t i) const { return i < items_.size() && !items_[i]->is<None>(); }

  Node* node(std::size_t i) const {
    if (i >= items_.size()) malformed();
    return items_[i];
  }

  template <class T>
  const T& as(const Node* value) const {
    if (!value || !value->is<T>()) malformed();
    return *value->as<T>();
  }

  std::int64_t integer(std::size_t i) const { return as<std::int64_t>(node(i)); }
  bool flag(std::size_t i) const {
    return node(i)->is<bool>() ? as<bool>(node(i)) : integer(i) != 0;
  }

  /// The members of a tuple, a list or a torch.Size.
  Arguments nested(std::size_t i) const {
    const Node* value = node(i);
    if (const Items* inner = call_to(*value, "torch", "Size"); inner && inner->size() == 1) {
      value = inner->front();
    }
    if (!sequence_of(*value)) malformed();
    return {*sequence_of(*value), function_, graph_};
  }

  Shape integers(std::size_t i) const {
    const Arguments members = nested(i);
    // One past the limit is enough for check_bounds() to refuse.
    Shape values(std::min(members.size(), limits::kRank + 1));
    for (std::size_t k = 0; k < values.size(); ++k) values[k] = members.integer(k);
    return values;
  }

  DType dtype(std::size_t i) const {
    const Name& name = as<Name>(node(i));
    const auto dtype = name.module == "torch" ? dtype_named(name.qualname) : std::nullopt;
    if (!dtype) throw FormatError("a tensor has the unknown dtype " + in_quotes(name.dotted()));
    return *dtype;
  }

  /// A stand-in if the dtype there is unknown. The other two say where the shape and storage are.
  std::optional<Tensor> of_unknown_dtype(std::size_t i, std::size_t shape,
                                         std::optional<std::size_t> storage = {}) const {
    const Name& name = as<Name>(node(i));
    if (name.module == "torch" && dtype_named(name.qualname)) return std::nullopt;
    return tensor_of_unknown_dtype(graph_, name.dotted(), integers(shape),
                                   storage ? as<Tensor>(node(*storage)).storage : nullptr);
  }

  /// A torch.layout's name, without "torch.".
  std::string_view layout(std::size_t i) const {
    std::string_view name;
    if (const Items* inner = call_to(*node(i), "torch.serialization", "_get_layout")) {
      name = as<Text>(Arguments(*inner, function_, graph_).node(0)).utf8;
    } else {
      name = as<Name>(node(i)).qualname;
    }
    return name.substr(name.rfind('.') + 1);
  }

  std::string device(std::size_t i) const {
    const Items* inner = call_to(*node(i), "torch", "device");
    if (!inner) return device_name(as<Text>(node(i)));
    const Arguments parts(*inner, function_, graph_);
    const std::string type = device_name(as<Text>(parts.node(0)));
    return parts.has(1) ? fmt::format("{}:{}", type, parts.integer(1)) : type;
  }

  /// A strided tensor of no subclass, which can be part of another.
  Node* dense(Node* value) const {
    const auto& tensor = as<Tensor>(value);
    if (tensor.layout != Layout::Strided || tensor.type || tensor.is_array()) malformed();
    return value;
  }
  Node* dense(std::size_t i) const { return dense(node(i)); }

 private:
  static const Items* call_to(const Node& value, std::string_view module, std::string_view name) {
    const auto* object = value.as<Object>();
    const bool matches = object && object->callee_name() && object->callee_name()->is(module, name);
    return matches ? &object->arguments() : nullptr;
  }

  std::string device_name(const Text& text) const {
    if (text.utf8.size() > limits::kDeviceBytes) malformed();
    return text.utf8;
  }

  const Items& items_;
  const Name& function_;
  Graph& graph_;
};

// (storage, offset, shape, strides, ...)
Tensor view_of_storage(const Arguments& args, std::optional<DType> dtype = std::nullopt) {
  const Tensor& raw = args.as<Tensor>(args.node(0));
  Tensor tensor{.dtype = dtype.value_or(raw.dtype),
                .shape = args.integers(2),
                .strides = args.integers(3),
                .storage = raw.storage,
                .device = raw.device};
  // The storage has an offset of its own if it is a legacy file's view of another.
  if (raw.layout != Layout::RawStorage || (raw.offset != 0 && tensor.dtype != raw.dtype) ||
      __builtin_add_overflow(raw.offset, args.integer(1), &tensor.offset)) {
    args.malformed();
  }
  // Before torch 0.4, no dimensions meant no elements.
  if (tensor.shape.empty() && raw.numel() == 0) {
    tensor.shape = {0};
    tensor.strides = {1};
  }
  return tensor;
}

void apply_math_bits(Tensor& tensor, const Arguments& args, std::size_t i) {
  if (!args.has(i)) return;
  const Dict& metadata = args.as<Dict>(args.node(i));
  if (metadata.pairs.size() > limits::kRank) args.malformed();
  tensor.conjugated = metadata.find("conj") != nullptr;
  tensor.negated = metadata.find("neg") != nullptr;
}

Tensor rebuild_v1(const Arguments& args) { return view_of_storage(args); }

Tensor rebuild_v2(const Arguments& args) {
  Tensor tensor = view_of_storage(args);
  tensor.requires_grad = args.flag(4);
  apply_math_bits(tensor, args, 6);
  return tensor;
}

Tensor rebuild_v3(const Arguments& args) {
  if (auto unknown = args.of_unknown_dtype(6, 2, 0)) return std::move(*unknown);
  Tensor tensor = view_of_storage(args, args.dtype(6));
  tensor.requires_grad = args.flag(4);
  apply_math_bits(tensor, args, 7);
  return tensor;
}

// (data, requires_grad, hooks, state), of which old files have fewer.
Tensor rebuild_parameter(const Arguments& args) {
  Tensor tensor = args.as<Tensor>(args.node(0));
  if (tensor.layout == Layout::RawStorage || tensor.is_array()) args.malformed();
  tensor.is_parameter = true;
  tensor.requires_grad = !args.has(1) || args.flag(1);
  if (args.has(3)) tensor.attributes = args.node(3);
  return tensor;
}

Tensor rebuild_meta(const Arguments& args) {
  if (auto unknown = args.of_unknown_dtype(0, 1)) return std::move(*unknown);
  return {.dtype = args.dtype(0),
          .requires_grad = args.flag(3),
          .shape = args.integers(1),
          .strides = args.integers(2),
          .device = "meta"};
}

Tensor rebuild_from_cpu(const Arguments& args) {
  Tensor tensor = args.as<Tensor>(args.dense(std::size_t{0}));
  if (tensor.dtype != args.dtype(1)) args.malformed();
  tensor.device = args.device(2);
  tensor.requires_grad = args.flag(3);
  return tensor;
}

Tensor rebuild_quantized(const Arguments& args) {
  Tensor tensor = view_of_storage(args);
  const Arguments quantizer = args.nested(4);
  const std::string& scheme = args.as<Name>(quantizer.node(0)).qualname;
  const bool per_channel = scheme.starts_with("per_channel_");
  if (info(tensor.dtype).category != Category::Quantized ||
      (scheme != "per_tensor_affine" && scheme != "per_channel_affine" &&
       scheme != "per_channel_affine_float_qparams")) {
    args.malformed();
  }
  tensor.parts = {{"scheme", args.graph().text(scheme)}};
  for (const char* name : {"scale", "zero_point"}) {
    Node* value = quantizer.node(tensor.parts.size());
    // Per channel they are tensors, or lists in old files.
    if (per_channel && !value->is<List>()) args.dense(value);
    tensor.parts.emplace_back(name, value);
  }
  if (per_channel) tensor.parts.emplace_back("axis", args.graph().add(quantizer.integer(3)));
  return tensor;
}

Tensor composed(Layout layout, const Node& values, Shape shape) {
  const Tensor& like = *values.as<Tensor>();
  return {.layout = layout, .dtype = like.dtype, .shape = std::move(shape), .device = like.device};
}

Tensor rebuild_sparse(const Arguments& args) {
  const Arguments data = args.nested(1);
  if (args.layout(0) == name_of(Layout::SparseCoo)) {
    Tensor tensor = composed(Layout::SparseCoo, *data.dense(1), data.integers(2));
    tensor.parts = {{"indices", data.dense(std::size_t{0})}, {"values", data.dense(1)}};
    if (data.has(3)) tensor.parts.emplace_back("is_coalesced", args.graph().add(data.flag(3)));
    return tensor;
  }
  for (const Layout layout :
       {Layout::SparseCsr, Layout::SparseCsc, Layout::SparseBsr, Layout::SparseBsc}) {
    if (args.layout(0) != name_of(layout)) continue;
    Tensor tensor = composed(layout, *data.dense(2), data.integers(3));
    tensor.parts = {{"compressed_indices", data.dense(std::size_t{0})},
                    {"plain_indices", data.dense(1)},
                    {"values", data.dense(2)}};
    return tensor;
  }
  args.malformed();
}

Tensor rebuild_nested(const Arguments& args) {
  const Shape& components = args.as<Tensor>(args.dense(1)).shape;
  Tensor tensor = composed(Layout::Nested, *args.dense(std::size_t{0}),
                           {components.empty() ? 0 : components.front()});
  for (const char* name : {"buffer", "sizes", "strides", "offsets"}) {
    tensor.parts.emplace_back(name, args.dense(tensor.parts.size()));
  }
  return tensor;
}

Tensor rebuild_jagged(const Arguments& args) {
  const Dict& keywords = args.as<Dict>(args.node(0));
  if (keywords.pairs.size() > limits::kRank) args.malformed();
  const std::uint64_t offsets = args.as<Tensor>(args.dense(keywords.find("offsets"))).numel();
  Tensor tensor = composed(Layout::Jagged, *args.dense(keywords.find("values")),
                           {static_cast<std::int64_t>(offsets) - 1});
  for (const char* name :
       {"values", "offsets", "lengths", "_ragged_idx", "_metadata_cache", "requires_grad"}) {
    if (Node* value = keywords.find(name)) tensor.parts.emplace_back(name, value);
  }
  return tensor;
}

// (class, dtype, shape, strides, offset, layout, device, requires_grad)
Tensor rebuild_wrapper(const Arguments& args) {
  args.as<Name>(args.node(0));
  if (auto unknown = args.of_unknown_dtype(1, 2)) return std::move(*unknown);
  return {.layout = Layout::Wrapper,
          .dtype = args.dtype(1),
          .requires_grad = args.flag(7),
          .shape = args.integers(2),
          .strides = args.integers(3),
          .offset = args.integer(4),
          .device = args.device(6),
          .parts = {{"layout", args.graph().text(args.layout(5).substr(0, limits::kDeviceBytes))}},
          .type = args.node(0)};
}

using Rebuilder = Tensor (*)(const Arguments&);

Rebuilder rebuilder_named(const Name& name) {
  static const std::map<std::string_view, Rebuilder> kInUtils{
      {"_rebuild_tensor", rebuild_v1},
      {"_rebuild_tensor_v2", rebuild_v2},
      {"_rebuild_tensor_v3", rebuild_v3},
      {"_rebuild_parameter", rebuild_parameter},
      {"_rebuild_parameter_with_state", rebuild_parameter},
      {"_rebuild_meta_tensor_no_storage", rebuild_meta},
      {"_rebuild_device_tensor_from_cpu_tensor", rebuild_from_cpu},
      {"_rebuild_qtensor", rebuild_quantized},
      {"_rebuild_sparse_tensor", rebuild_sparse},
      {"_rebuild_sparse_csr_tensor", rebuild_sparse},
      {"_rebuild_nested_tensor", rebuild_nested},
      {"_rebuild_wrapper_subclass", rebuild_wrapper},
  };
  if (name.is("torch.nested._internal.nested_tensor", "_rebuild_njt")) return rebuild_jagged;
  if (name.module != "torch._utils") return nullptr;
  const auto entry = kInUtils.find(name.qualname);
  return entry == kInUtils.end() ? nullptr : entry->second;
}

// (function, class, arguments, state). An unknown function leaves the whole call an Object.
std::optional<Tensor> rebuild_from_type(const Arguments& args) {
  const Name* function = args.node(0)->as<Name>();
  const Rebuilder rebuild = function ? rebuilder_named(*function) : nullptr;
  const Name* type = args.node(1)->as<Name>();
  if (!rebuild || !type) return std::nullopt;
  Tensor tensor = rebuild(args.nested(2));
  // A jagged tensor's class is implied, and its state only repeats its parts.
  const bool is_implied = type->is("torch", "Tensor") || type->is("torch._tensor", "Tensor") ||
                          type->is("torch.nested._internal.nested_tensor", "NestedTensor");
  if (!is_implied) tensor.type = args.node(1);
  if (args.has(3)) tensor.attributes = args.node(3);
  return tensor;
}

// Before torch 0.4, tensors and variables were made empty and then given their state.
std::optional<Tensor> rebuild_from_state(const Name& type, const Node& state, Graph& graph) {
  if (!state.is<Tuple>()) return std::nullopt;
  const Arguments args(state.as<Tuple>()->items, type, graph);
  if ((type.module == "torch" || type.module == "torch.cuda") &&
      type.qualname.ends_with("Tensor") && args.size() == 4) {
    return view_of_storage(args);
  }
  const bool is_parameter = type.is("torch.nn.parameter", "Parameter");
  if ((!is_parameter && !type.is("torch.autograd.variable", "Variable")) || args.size() != 5) {
    return std::nullopt;
  }
  Tensor tensor = args.as<Tensor>(args.dense(std::size_t{0}));
  tensor.is_parameter = is_parameter;
  tensor.requires_grad = args.flag(3);
  return tensor;
}

// How our own formats spell a NumPy array whose data is outside the pickle.
Tensor rebuild_array(const Arguments& args) {
  Tensor tensor = args.as<Tensor>(args.node(0));
  if (!is_bare(tensor) || !tensor.storage || !code_of_dtype(tensor.dtype) ||
      !is_whole_buffer({tensor.storage, {args.node(0)}})) {
    args.malformed();
  }
  tensor.array = ArrayKind::Numpy2;
  tensor.device = "cpu";
  return tensor;
}

std::optional<Tensor> rebuild(const Object& object, const Name& name, Graph& graph) {
  if (object.state) return rebuild_from_state(name, *object.state, graph);
  if (object.construction != Construction::Call) return std::nullopt;
  const Arguments args(object.arguments(), name, graph);
  if (const Rebuilder rebuilder = rebuilder_named(name)) return rebuilder(args);
  if (name.is("torch.nn.parameter", "Parameter") && args.has(0)) return rebuild_parameter(args);
  if (name.is("torch._tensor", "_rebuild_from_type_v2") ||
      name.is("torch._tensor", "_rebuild_from_type")) {
    return rebuild_from_type(args);
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string_view> storage_class_of(DType dtype) {
  for (const auto& [held, name] : kStorageClasses) {
    if (held == dtype) return name;
  }
  return std::nullopt;
}

std::optional<DType> dtype_of_storage(const Name& storage_class) {
  for (const auto& [dtype, name] : kStorageClasses) {
    if (name == storage_class.qualname) return dtype;
  }
  if (storage_class.qualname.ends_with("UntypedStorage")) return DType::UInt8;
  return std::nullopt;
}

Tensor raw_storage(StoragePtr storage, DType dtype, std::string device) {
  return {.layout = Layout::RawStorage,
          .dtype = dtype,
          .shape = {static_cast<std::int64_t>(storage->size() / info(dtype).size)},
          .strides = {1},
          .storage = std::move(storage),
          .device = std::move(device)};
}

void simplify_tensor(Node& node, Graph& graph) {
  const Object& object = *node.as<Object>();
  const Name* name = object.callee_name();
  if (name && name->is("numpy", "asarray") && object.arguments().size() == 1 &&
      object.arguments()[0]->is<Tensor>()) {
    return node.set(rebuild_array({object.arguments(), *name, graph}));
  }
  if (!name || !name->module.starts_with("torch")) return;
  std::optional<Tensor> tensor = rebuild(object, *name, graph);
  if (!tensor) return;
  check_bounds(*tensor);
  if (info(tensor->dtype).category == Category::Quantized && tensor->storage &&
      !tensor->part("scheme")) {
    throw CorruptError("the pickle is damaged: a quantized tensor has no scale");
  }
  node.set(std::move(*tensor));
}

bool set_old_parameter_state(Tensor& parameter, const Node& state) {
  const Items* fields = sequence_of(state);
  const bool has_data = fields && fields->size() == 5;  // (data, grad, hooks, requires_grad, ...)
  if (!parameter.is_parameter || !fields || (fields->size() != 3 && !has_data)) return false;
  const auto* requires_grad = (*fields)[has_data ? 3 : 0]->as<bool>();
  const auto* data = has_data ? fields->front()->as<Tensor>() : &parameter;
  if (!requires_grad || !data || (has_data && !is_bare(*data))) return false;
  if (has_data) parameter = *data;
  parameter.is_parameter = true;
  parameter.requires_grad = *requires_grad;
  return true;
}

}  // namespace tensorkeep
