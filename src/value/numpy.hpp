#pragma once

#include <optional>
#include <string_view>

#include "tensorkeep/value.hpp"

// NumPy's arrays, which are Objects in a graph, however NumPy's versions and pickle's protocols
// spell them.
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

}  // namespace tensorkeep
