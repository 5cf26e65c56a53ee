#include "loader.hpp"

#include <algorithm>
#include <map>

#include "build.hpp"
#include "io/source_storage.hpp"
#include "model/checkpoint.hpp"
#include "streams.hpp"
#include "value/paths.hpp"
#include "value/walk.hpp"

namespace tensorkeep::python {

Loader::Loader(Value root) : root_(std::move(root)), uses_(storages_of(*root_.node)) {}

nb::list Loader::buffers() const {
  // Most layouts recur, and every new tuple brings the garbage collector's next pass closer.
  std::map<std::tuple<DType, Shape, Shape, std::string>, nb::object, std::less<>> known;
  const auto layout = [&](const DType& dtype, const Shape& shape, const Shape& strides,
                          const std::string& device) {
    const auto entry = known.find(std::tie(dtype, shape, strides, device));
    if (entry != known.end()) return entry->second;
    return known[{dtype, shape, strides, device}] = nb::make_tuple(
               to_str(info(dtype).name), to_tuple(shape), to_tuple(strides), to_str(device));
  };
  nb::list result;
  for (const StorageUse& use : uses_) {
    const Tensor& tensor = *use.tensors.front()->as<Tensor>();
    result.append(is_whole_buffer(use)
                      ? layout(tensor.dtype, tensor.shape, tensor.strides, tensor.device)
                      : layout(DType::UInt8, {static_cast<std::int64_t>(use.storage->size())}, {1},
                               tensor.device));
  }
  return result;
}

nb::list Loader::file_offsets() const {
  struct Place {
    int descriptor = -1;
    std::uint64_t offset = 0;
  };
  std::vector<Place> places(uses_.size());
  without_gil([&] {
    for (std::size_t i = 0; i < uses_.size(); ++i) {
      const auto* storage = dynamic_cast<const SourceStorage*>(uses_[i].storage.get());
      if (!storage || storage->size() == 0 || storage->source().descriptor() < 0) continue;
      const std::uint64_t offset = storage->position();
      const auto is_aligned = [&](const Node* node) {
        return offset % info(node->as<Tensor>()->dtype).size == 0;
      };
      if (std::ranges::all_of(uses_[i].tensors, is_aligned)) {
        places[i] = {storage->source().descriptor(), offset};
      }
    }
  });
  nb::list result;
  for (std::size_t i = 0; i < uses_.size(); ++i) {
    const auto [descriptor, offset] = places[i];
    result.append(descriptor < 0
                      ? nb::none()
                      : nb::object(nb::make_tuple(descriptor, offset, uses_[i].storage->size())));
  }
  return result;
}

std::vector<std::size_t> Loader::cpu_buffers() const {
  NodeSet under;
  for (const Node* node : reachable(cpu_state(root_.document->file.graph))) under.insert(*node);
  std::vector<std::size_t> indices;
  for (std::size_t i = 0; i < uses_.size(); ++i) {
    if (under.contains(*uses_[i].tensors.front())) indices.push_back(i);
  }
  return indices;
}

void Loader::fill(const nb::dict& destinations) const {
  std::vector<Transfer> transfers;
  Items tensors;
  for (const auto [index, destination] : destinations) {
    const StorageUse& use = uses_.at(nb::cast<std::size_t>(index));
    transfers.push_back(make_transfer(use.storage, destination));
    tensors.push_back(use.tensors.front());
  }
  without_gil([&] {
    run_transfers(transfers,
                  [&](std::size_t i) { return describe_place(root_.root(), *tensors[i]); });
  });
}

nb::object Loader::build(const nb::list& buffers, nb::handle hooks) const {
  if (buffers.size() != uses_.size())
    throw nb::value_error("there must be one tensor for each buffer");
  return build_python(root_, uses_, buffers, hooks);
}

}  // namespace tensorkeep::python
