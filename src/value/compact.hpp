#pragma once

#include <vector>

#include "tensorkeep/value.hpp"

namespace tensorkeep {

/// Whether two tensors over one storage have the same values in the same places.
bool is_same_view(const Tensor& a, const Tensor& b);

/// Whether the tensor is strided and has nothing but its view of a storage: no flags, class or
/// state.
bool is_bare(const Tensor& tensor);

/// A storage, and the tensors that view it.
struct StorageUse {
  StoragePtr storage;
  Items tensors;
};

/// The storages that `root` reaches, in order of first use.
std::vector<StorageUse> storages_of(Node& root);

/// Those that are not NumPy arrays'.
std::vector<StorageUse> without_arrays(std::vector<StorageUse> uses);

/// Whether one tensor is all there is to the storage, so that it can be allocated as it is.
bool is_whole_buffer(const StorageUse& use);

/// Gives each tensor a storage that holds no more than it needs. Tensors whose extents overlap
/// keep sharing one, and so do the weights of an RNN. A tensor that overlaps no other also loses
/// the gaps between its elements. Returns storages_of() the result.
std::vector<StorageUse> compact(Node& root);

}  // namespace tensorkeep
