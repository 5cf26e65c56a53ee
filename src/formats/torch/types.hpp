#pragma once

#include <optional>
#include <string_view>

#include "tensorkeep/value.hpp"

// torch's names for storages, and the calls by which it pickles tensors.
namespace tensorkeep {

/// The typed storage class for a dtype, such as "FloatStorage". The newer dtypes have none.
std::optional<std::string_view> storage_class_of(DType dtype);

/// The dtype of a storage class's elements. An untyped storage holds uint8.
std::optional<DType> dtype_of_storage(const Name& storage_class);

/// A storage as a value of its own.
Tensor raw_storage(StoragePtr storage, DType dtype, std::string device);

/// If the Object in `node` is one of torch's ways to pickle a tensor, from any version, replaces it
/// by that Tensor. Throws CorruptError if its arguments make no sense.
void simplify_tensor(Node& node, Graph& graph);

/// torch 0.3 made a Parameter from its data, and then gave it (requires_grad, volatile, hooks).
/// Returns whether the state is of that form.
bool set_old_parameter_state(Tensor& parameter, const Node& state);

}  // namespace tensorkeep
