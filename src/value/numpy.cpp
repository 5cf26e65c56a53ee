#include "value/numpy.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "base/limits.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

constexpr auto kCodes = std::to_array<std::pair<std::string_view, DType>>({
    {"b1", DType::Bool},
    {"i1", DType::Int8},
    {"i2", DType::Int16},
    {"i4", DType::Int32},
    {"i8", DType::Int64},
    {"u1", DType::UInt8},
    {"u2", DType::UInt16},
    {"u4", DType::UInt32},
    {"u8", DType::UInt64},
    {"f2", DType::Float16},
    {"f4", DType::Float32},
    {"f8", DType::Float64},
    {"c8", DType::Complex64},
    {"c16", DType::Complex128},
});

std::optional<Shape> naturals_in(const Node& tuple) {
  const Items* items = sequence_of(tuple);
  if (!items || items->size() > limits::kRank) return std::nullopt;
  Shape numbers;
  for (const Node* item : *items) {
    const auto* number = item->as<std::int64_t>();
    if (!number || *number < 0) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

bool is_text(const Node& node, std::string_view text) {
  return node.is<Text>() && node.as<Text>()->utf8 == text;
}

bool is_true(const Node& flag) {
  if (const auto* number = flag.as<std::int64_t>()) return *number != 0;
  return flag.is<bool>() && *flag.as<bool>();
}

std::optional<NumpyArray> laid_out(Node* dtype, const Node& sizes, bool is_fortran, Node* data) {
  std::optional<Shape> shape = naturals_in(sizes);
  if (!shape) return std::nullopt;
  // Even the strides of an empty array must not overflow, in bytes.
  std::uint64_t span = 64;
  for (const std::int64_t size : *shape)
    span = saturating_product(span, std::max<std::int64_t>(size, 1));
  if (span > INT64_MAX) return std::nullopt;

  return NumpyArray{dtype, *shape,
                    is_fortran ? fortran_strides(*shape) : contiguous_strides(*shape), data};
}

std::optional<NumpyArray> transposed(const NumpyArray& array, const Node& order) {
  Shape identity(array.shape.size());
  std::iota(identity.begin(), identity.end(), 0);
  const std::optional<Shape> axes = naturals_in(order);
  if (!axes || !std::ranges::is_permutation(*axes, identity)) return std::nullopt;
  NumpyArray result{array.dtype, {}, {}, array.data};
  for (const std::int64_t axis : *axes) {
    result.shape.push_back(array.shape[axis]);
    result.strides.push_back(array.strides[axis]);
  }
  return result;
}

/// One of (version, byte order, subarray, names, fields, size, ...), or null.
const Node* dtype_field(const Node& dtype, std::size_t index) {
  const auto* object = dtype.as<Object>();
  const Items* state = object && object->state ? sequence_of(*object->state) : nullptr;
  return state && index < state->size() ? (*state)[index] : nullptr;
}

const std::string* bytes_of(const Node& data) {
  if (const auto* bytes = data.as<Bytes>()) return &bytes->data;
  return data.is<Text>() ? &data.as<Text>()->utf8 : nullptr;
}

StoragePtr in_native_order(StoragePtr storage, const NumpyArray& array, DType dtype) {
  const Node* order = dtype_field(*array.dtype, 1);
  return order && is_text(*order, ">") ? swap_bytes(std::move(storage), dtype) : storage;
}

/// Whether a Tensor can say all that there is to say about it: it has no subclass or metadata.
bool is_plain_array(const Object& object, const NumpyArray& array) {
  const bool is_base_class =
      is_numpy(object.callee_name(), "_frombuffer")
          ? !object.state
          : !object.arguments().empty() && is_numpy(object.arguments()[0]->as<Name>(), "ndarray");
  return is_base_class && object.items.empty() && object.pairs.empty() && !object.state_setter &&
         array.dtype->is<Object>() && is_numpy(array.dtype->as<Object>()->callee_name(), "dtype") &&
         !dtype_field(*array.dtype, 8);
}

std::optional<DType> dtype_filling(const NumpyArray& array, std::uint64_t bytes) {
  const std::optional<DType> dtype = dtype_of_code(numpy_code(*array.dtype));
  if (!dtype) return std::nullopt;
  std::uint64_t size = info(*dtype).size;
  for (const std::int64_t extent : array.shape) size *= extent;
  return size == bytes ? dtype : std::nullopt;
}

}  // namespace

bool is_numpy(const Name* name, std::string_view qualname) {
  return name && name->qualname == qualname &&
         (name->module == "numpy" || name->module.starts_with("numpy."));
}

std::optional<NumpyArray> numpy_array(const Node& node) {
  const auto* object = node.as<Object>();
  if (!object) return std::nullopt;
  if (is_numpy(object->callee_name(), "_reconstruct")) {
    // (version, shape, dtype, is_fortran, data), of which old files lack the first.
    const Items* state = object->state ? sequence_of(*object->state) : nullptr;
    if (!state || state->size() < 4) return std::nullopt;
    const auto fields = std::span(*state).last(4);
    return laid_out(fields[1], *fields[0], is_true(*fields[2]), fields[3]);
  }
  // Protocol 5 has (data, dtype, shape, order), and for the order "K" also the axes.
  const Items& args = object->arguments();
  if (!is_numpy(object->callee_name(), "_frombuffer") || args.size() < 4) return std::nullopt;
  const std::optional<NumpyArray> array =
      laid_out(args[1], *args[2], is_text(*args[3], "F"), args[0]);
  const bool has_axes = is_text(*args[3], "K") && args.size() > 4 && !args[4]->is<None>();
  return array && has_axes ? transposed(*array, *args[4]) : array;
}

std::optional<NumpyArray> numpy_scalar(const Node& node) {
  const auto* object = node.as<Object>();
  if (!object || !is_numpy(object->callee_name(), "scalar") || object->arguments().size() != 2)
    return std::nullopt;
  const NumpyArray array{object->arguments()[0], {}, {}, object->arguments()[1]};
  return tensor_dtype(array) ? std::optional(array) : std::nullopt;
}

std::string_view numpy_code(const Node& dtype) {
  const auto* object = dtype.as<Object>();
  const Text* code =
      object && !object->arguments().empty() ? object->arguments()[0]->as<Text>() : nullptr;
  if (!code) return "";
  return std::string_view(code->utf8).substr(code->utf8.find_first_of("<>|=") == 0 ? 1 : 0);
}

std::uint64_t numpy_record_size(const Node& dtype) {
  const Node* size = dtype_field(dtype, 5);
  const auto* bytes = size ? size->as<std::int64_t>() : nullptr;
  return bytes ? std::max<std::int64_t>(*bytes, 0) : 0;
}

std::optional<DType> tensor_dtype(const NumpyArray& array) {
  const std::string* bytes = bytes_of(*array.data);
  return bytes ? dtype_filling(array, bytes->size()) : std::nullopt;
}

Tensor view_as_tensor(const NumpyArray& array, DType dtype) {
  const StoragePtr bytes = borrow(std::as_bytes(std::span(*bytes_of(*array.data))));
  return {.dtype = dtype,
          .shape = array.shape,
          .strides = array.strides,
          .storage = in_native_order(bytes, array, dtype)};
}

std::optional<DType> dtype_of_code(std::string_view code) {
  const auto* known = std::ranges::find(kCodes, code, &decltype(kCodes)::value_type::first);
  return known == kCodes.end() ? std::nullopt : std::optional(known->second);
}

std::optional<std::string_view> code_of_dtype(DType dtype) {
  const auto* known = std::ranges::find(kCodes, dtype, &decltype(kCodes)::value_type::second);
  return known == kCodes.end() ? std::nullopt : std::optional(known->first);
}

Shape fortran_strides(const Shape& shape) {
  const Shape reversed = contiguous_strides({shape.rbegin(), shape.rend()});
  return {reversed.rbegin(), reversed.rend()};
}

void arrays_to_tensors(const Items& candidates, Node& root,
                       const std::unordered_map<const Node*, StoragePtr>& held, Budget& budget) {
  std::vector<std::pair<Tensor*, NumpyArray>> converted;
  ScratchMap<const Node*, std::size_t> uses;
  NodeSet is_data;
  for (Node* node : candidates) {
    std::optional<NumpyArray> array = numpy_array(*node);
    if (!array || !is_plain_array(*node->as<Object>(), *array)) continue;
    const auto storage = held.find(array->data);
    const std::optional<DType> dtype = storage == held.end()
                                           ? tensor_dtype(*array)
                                           : dtype_filling(*array, storage->second->size());
    if (!dtype) continue;
    const bool is_old = node->as<Object>()->callee_name()->module.starts_with("numpy.core");
    node->set(Tensor{.dtype = *dtype,
                     .array = is_old ? ArrayKind::Numpy1 : ArrayKind::Numpy2,
                     .shape = std::move(array->shape),
                     .strides = std::move(array->strides)});
    if (storage != held.end()) {
      node->as<Tensor>()->storage = in_native_order(storage->second, *array, *dtype);
      continue;
    }
    ++uses[array->data];
    is_data.insert(*array->data);
    converted.emplace_back(node->as<Tensor>(), std::move(*array));
  }
  if (converted.empty()) return;
  for (const Node* node : reachable({&root})) {
    if (is_data.contains(*node)) ++uses[node];
  }
  const auto bytes_in = [](Node& data) -> std::string& {
    return data.is<Bytes>() ? data.as<Bytes>()->data : data.as<Text>()->utf8;
  };
  // Before any copy is made.
  for (const auto& [tensor, array] : converted) {
    if (uses[array.data] > 1)
      budget.spend(bytes_in(*array.data).size() / kArrayDiscount, "filling its NumPy arrays");
  }
  for (const auto& [tensor, array] : converted) {
    std::string& bytes = bytes_in(*array.data);
    const bool is_last_use = --uses[array.data] == 0;
    tensor->storage =
        in_native_order(own(is_last_use ? std::exchange(bytes, {}) : bytes), array, tensor->dtype);
  }
}

}  // namespace tensorkeep
