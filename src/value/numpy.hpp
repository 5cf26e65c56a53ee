#pragma once

#include <optional>
#include <string_view>
#include <unordered_map>

#include "tensorkeep/value.hpp"
#include "value/budget.hpp"

// NumPy's arrays, however NumPy's versions and pickle's protocols spell them. A plain array of
// numbers becomes a Tensor as it is read, and any other stays an Object.
namespace tensorkeep {

struct NumpyArray {
  Node* dtype;
  Shape shape;
  Shape strides;  ///< In elements. They are dense.
  Node* data;     ///< Bytes, Python 2's Text, or a List if it holds objects.
};

/// Whether the name is NumPy's own `qualname`, in whichever of its modules.
bool is_numpy(const Name* name, std::string_view qualname);

/// None unless the node is an array, with a shape that could be true.
std::optional<NumpyArray> numpy_array(const Node& node);

/// One of NumPy's numbers, such as a float32, as an array with no dimensions.
std::optional<NumpyArray> numpy_scalar(const Node& node);

/// The code of a dtype without its byte order, such as "f8", or nothing if it is not a dtype.
std::string_view numpy_code(const Node& dtype);

/// The size that a structured dtype gives for one element, and else zero.
std::uint64_t numpy_record_size(const Node& dtype);

/// torch's dtype for an array of plain numbers that has all of its bytes, and else none.
std::optional<DType> tensor_dtype(const NumpyArray& array);

/// Such an array as a tensor. It borrows the bytes from the array's graph.
Tensor view_as_tensor(const NumpyArray& array, DType dtype);

/// Between NumPy's codes, such as "f4", and torch's dtypes. Each side has some that the other
/// lacks.
std::optional<DType> dtype_of_code(std::string_view code);
std::optional<std::string_view> code_of_dtype(DType dtype);

Shape fortran_strides(const Shape& shape);

/// Makes Tensors of those `candidates` that are plain arrays of numbers. They take over the bytes
/// that nothing else in the graph, from `root` on, has a use for. `held` has the storages that
/// stand for the content of some empty nodes, each the data of one array at most.
void arrays_to_tensors(const Items& candidates, Node& root,
                       const std::unordered_map<const Node*, StoragePtr>& held, Budget& budget);

}  // namespace tensorkeep
