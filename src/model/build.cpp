#include "tensorkeep/build.hpp"

#include <fmt/format.h>

#include "model/describe.hpp"
#include "tensorkeep/error.hpp"

namespace tensorkeep {

Tensor make_tensor(DType dtype, Shape shape, StoragePtr storage) {
  Tensor tensor{.dtype = dtype, .shape = std::move(shape)};
  tensor.strides = contiguous_strides(tensor.shape);
  check_bounds(tensor);
  tensor.storage = std::move(storage);
  if (tensor.nbytes() != tensor.storage->size()) {
    throw MismatchError(fmt::format("a tensor of {} takes {} bytes, not {}",
                                    dtype_and_shape(tensor), tensor.nbytes(),
                                    tensor.storage->size()));
  }
  return tensor;
}

Node* add_dict(Graph& graph, const std::vector<std::pair<std::string, Node*>>& entries) {
  Dict dict;
  for (const auto& [key, value] : entries) dict.pairs.emplace_back(graph.text(key), value);
  return graph.add(std::move(dict));
}

}  // namespace tensorkeep
