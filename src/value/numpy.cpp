#include "value/numpy.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/limits.hpp"
#include "value/budget.hpp"
#include "value/views.hpp"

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

  if (!is_fortran) return NumpyArray{dtype, *shape, contiguous_strides(*shape), data};
  const Shape reversed = contiguous_strides({shape->rbegin(), shape->rend()});
  return NumpyArray{dtype, *shape, {reversed.rbegin(), reversed.rend()}, data};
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
  return code ? std::string_view(code->utf8) : "";
}

std::uint64_t numpy_record_size(const Node& dtype) {
  const Node* size = dtype_field(dtype, 5);
  const auto* bytes = size ? size->as<std::int64_t>() : nullptr;
  return bytes ? std::max<std::int64_t>(*bytes, 0) : 0;
}

std::optional<DType> tensor_dtype(const NumpyArray& array) {
  const auto* known =
      std::ranges::find(kCodes, numpy_code(*array.dtype), &decltype(kCodes)::value_type::first);
  const std::string* bytes = bytes_of(*array.data);
  if (known == kCodes.end() || !bytes) return std::nullopt;
  const std::uint64_t size = Tensor{.shape = array.shape}.numel() * info(known->second).size;
  return size == bytes->size() ? std::optional(known->second) : std::nullopt;
}

Tensor view_as_tensor(const NumpyArray& array, DType dtype) {
  StoragePtr storage = borrow(std::as_bytes(std::span(*bytes_of(*array.data))));
  if (const Node* order = dtype_field(*array.dtype, 1); order && is_text(*order, ">")) {
    storage = swap_bytes(std::move(storage), dtype);
  }
  return {.dtype = dtype, .shape = array.shape, .strides = array.strides, .storage = storage};
}

}  // namespace tensorkeep
