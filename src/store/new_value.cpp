#include "store/new_value.hpp"

#include <unordered_map>

#include "formats/torch/loadable.hpp"
#include "formats/torch/pickle.hpp"
#include "value/paths.hpp"
#include "value/walk.hpp"

namespace tensorkeep::store {

NewValue flatten(const Graph& graph) {
  Graph copy;
  Node& root = checked_copy(graph, copy);
  const std::vector<StorageUse> uses = without_arrays(compact(root));
  const TorchPickle pickle = write_torch_pickle(root, uses);
  std::unordered_map<const Storage*, std::uint64_t> names;
  for (const auto& [path, node] : as_unsavable([&] { return named_tensors(root); }))
    names.try_emplace(node->as<Tensor>()->storage.get(), hash_of(path)[0]);
  NewValue value;
  for (const StoragePtr& bytes : pickle.storages) {
    const std::size_t key = value.size();
    const ElementLayout layout =
        key < uses.size() ? element_layout_of(uses[key].tensors.front()->as<Tensor>()->dtype)
                          : ElementLayout{};
    const std::uint64_t name = names.try_emplace(bytes.get(), key + 1).first->second;
    value.push_back({{name, bytes->size(), layout}, bytes});
  }
  const StoragePtr last = own(pickle.bytes());
  value.push_back({{.size = last->size()}, last});
  return value;
}

}  // namespace tensorkeep::store
