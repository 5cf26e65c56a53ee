#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "io/cursor.hpp"
#include "tensorkeep/value.hpp"
#include "value/budget.hpp"
#include "value/compact.hpp"

// The pickle inside a torch file: a value whose storages are kept elsewhere, under keys.
namespace tensorkeep {

/// Gives the storage under `key`, which must hold at least `size` bytes. It is called once for each
/// key. `count` is the same size in the elements that the pickle declares.
using StorageOpener =
    std::function<StoragePtr(const std::string& key, std::uint64_t size, std::uint64_t count)>;

struct TorchPickleHooks {
  StorageOpener open_storage{};
  /// May replace an Object that is not a tensor.
  std::function<void(Node&)> on_object{};
  /// Gives the tensor that a persistent id stands for if that is just an integer.
  std::function<Tensor(std::int64_t)> whole_tensor{};
  /// As in PickleHooks.
  Budget* budget = nullptr;
  /// What the cursor reads, if the data of NumPy arrays may be left there. It has no checksums.
  SourcePtr file{};
};

/// Parses a pickle, and makes Tensors of the calls that stand for them.
Node* read_torch_pickle(Cursor& input, Graph& graph, const TorchPickleHooks& torch_hooks);

/// A storage key as text: the oldest files have integers.
std::string storage_key(const Node& key);

struct TorchPickle {
  StoragePtr content;                           ///< It borrows from the graph.
  std::vector<StoragePtr> storages;             ///< The key of each is its index.
  std::map<std::size_t, std::uint64_t> counts;  ///< If it is legacy, their sizes in elements.

  std::string bytes() const { return read_verified(content); }
};

struct TorchPickleStyle {
  /// A tensor for which this holds is written as its storage's key alone.
  std::function<bool(std::size_t key, const Tensor&)> is_whole{};
  bool is_legacy = false;
};

/// `uses` are the storages_of() `root`, and give the keys. A NumPy array that is left out of them
/// is written into the pickle, as NumPy does. Throws UnsavableError if a load would refuse it.
TorchPickle write_torch_pickle(Node& root, const std::vector<StorageUse>& uses,
                               const TorchPickleStyle& style = {});

}  // namespace tensorkeep
