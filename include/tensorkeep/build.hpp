#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tensorkeep/checkpoint.hpp"
#include "tensorkeep/value.hpp"

// Making values to save. Nodes that are passed in must belong to the same graph.
namespace tensorkeep {

/// A row-major tensor over all of a storage. Throws MismatchError if their sizes differ.
Tensor make_tensor(DType dtype, Shape shape, StoragePtr storage);

/// The same over the caller's memory, which must outlive the tensor and any save of it.
template <class T>
Tensor borrow_tensor(const std::vector<T>& values, Shape shape) {
  return make_tensor(dtype_of<T>(), std::move(shape), borrow(std::as_bytes(std::span(values))));
}
template <class T>
Tensor borrow_tensor(std::vector<T>&& values, Shape shape) = delete;

Node* add_dict(Graph& graph, const std::vector<std::pair<std::string, Node*>>& entries);

}  // namespace tensorkeep
