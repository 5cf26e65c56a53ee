#include <algorithm>
#include <map>

#include "bindings.hpp"
#include "build.hpp"
#include "devices.hpp"
#include "io/mover.hpp"
#include "io/posix/platform.hpp"
#include "io/source_storage.hpp"
#include "model/checkpoint.hpp"
#include "tensorkeep/text.hpp"
#include "value/paths.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep::python {
namespace {

/// One dense tensor that can hold a storage.
struct BufferLayout {
  nb::str dtype;
  IntTuple shape;
  IntTuple strides;
  nb::str device;  ///< As saved.
};

/// Takes a layout, and gives a function that makes an empty tensor or array of it.
using AllocatorFor = nb::typed<nb::callable, nb::object(BufferLayout)>;

/// One Python object for each layout. Most layouts recur.
class ByLayout {
 public:
  explicit ByLayout(std::function<nb::object(BufferLayout)> make) : make_(std::move(make)) {}

  const nb::object& at(DType dtype, const Shape& shape, const Shape& strides,
                       const std::string& device) {
    const auto entry = known_.find(std::tie(dtype, shape, strides, device));
    if (entry != known_.end()) return entry->second;
    nb::object made =
        make_({to_str(info(dtype).name), to_tuple(shape), to_tuple(strides), to_str(device)});
    return known_[{dtype, shape, strides, device}] = std::move(made);
  }

 private:
  std::function<nb::object(BufferLayout)> make_;
  std::map<std::tuple<DType, Shape, Shape, std::string>, nb::object, std::less<>> known_;
};

/// Reads one tensor after another, without the plan that a whole value needs.
class TensorReader {
 public:
  explicit TensorReader(const AllocatorFor& allocator_for)
      : allocators_(
            [allocator_for](BufferLayout layout) { return allocator_for(std::move(layout)); }) {}

  nb::object read(const Value& value, const nb::str& path) {
    const auto* tensor = value.node->as<Tensor>();
    if (!tensor || !is_plain(*tensor) || tensor->conjugated || tensor->negated ||
        tensor->numel() == 0 || !tensor->is_dense()) {
      return nb::none();
    }
    const nb::object& allocate =
        allocators_.at(tensor->dtype, tensor->shape, tensor->strides, tensor->device);
    if (allocate.is_none()) return nb::none();
    nb::object result = allocate();
    const Transfer transfer{
        slice(tensor->storage, tensor->offset * info(tensor->dtype).size, tensor->extent()),
        address_in(result.attr(data_ptr_)())};
    const std::string name = to_utf8(path);
    without_gil([&] { run_transfer(transfer, [&] { return in_quotes(name); }); });
    return result;
  }

 private:
  ByLayout allocators_;
  nb::object data_ptr_ = checked(PyUnicode_InternFromString("data_ptr"));
};

/// A storage in a mapped file. Unlike Python's own mappings, it holds no descriptor.
struct MappedBytes {
  std::shared_ptr<const platform::Mapping> file;
  std::span<std::byte> bytes;
};

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  const std::span<std::byte> bytes = nb::inst_ptr<MappedBytes>(self)->bytes;
  return PyBuffer_FillInfo(view, self, bytes.data(), std::ssize(bytes), 0, flags);
}

/// The three steps from a graph to Python values.
class Loader {
 public:
  explicit Loader(Value root) : root_(std::move(root)) {
    for (StorageUse& use : storages_of(*root_.node)) {
      if (std::ranges::none_of(use.tensors,
                               [](const Node* node) { return node->as<Tensor>()->is_array(); })) {
        uses_.push_back(std::move(use));
      } else if (is_whole_buffer(use)) {
        arrays_.emplace_back(use.tensors.front(), nb::object());
      } else {
        throw CorruptError("a NumPy array shares its bytes, or does not have all of them");
      }
    }
  }

  bool has_arrays() const { return !arrays_.empty(); }

  void read_arrays(const AllocatorFor& allocator_for) {
    ByLayout allocators([&](BufferLayout layout) { return allocator_for(std::move(layout)); });
    std::vector<Transfer> transfers;
    for (auto& [node, array] : arrays_) {
      const Tensor& saved = *node->as<Tensor>();
      array = allocators.at(saved.dtype, saved.shape, saved.strides, saved.device)();
      transfers.push_back({values_of(saved, saved.strides), memory_of(array).data()});
    }
    without_gil([&] {
      run_transfers(transfers,
                    [&](std::size_t i) { return describe_place(root_.root(), *arrays_[i].first); });
    });
  }

  nb::typed<nb::list, BufferLayout> buffers() const {
    ByLayout layouts([](BufferLayout layout) { return nb::cast(std::move(layout)); });
    nb::list result;
    for (const StorageUse& use : uses_) {
      const Tensor& tensor = *use.tensors.front()->as<Tensor>();
      const auto size = static_cast<std::int64_t>(use.storage->size());
      result.append(is_whole_buffer(use)
                        ? layouts.at(tensor.dtype, tensor.shape, tensor.strides, tensor.device)
                        : layouts.at(DType::UInt8, {size}, {1}, tensor.device));
    }
    return result;
  }

  std::vector<std::optional<MappedBytes>> map_buffers() const {
    return without_gil([&] {
      std::map<const Source*, std::shared_ptr<const platform::Mapping>> files;
      std::vector<std::optional<MappedBytes>> mapped(uses_.size());
      for (std::size_t i = 0; i < uses_.size(); ++i) {
        const SourceStorage* storage = mappable_storage(uses_[i]);
        if (!storage) continue;
        const Source& source = storage->source();
        auto& file = files[&source];
        if (!file)
          file = std::make_shared<platform::Mapping>(
              platform::Mapping::copy_on_write(source.descriptor(), source.size()));
        if (*file) mapped[i] = {file, file->bytes().subspan(storage->position(), storage->size())};
      }
      return mapped;
    });
  }

  std::vector<std::size_t> cpu_buffers() const {
    if (uses_.empty()) return {};
    NodeSet under;
    for (const Node* node : reachable(cpu_state(root_.document->file.graph))) under.insert(*node);
    std::vector<std::size_t> indices;
    for (std::size_t i = 0; i < uses_.size(); ++i) {
      if (under.contains(*uses_[i].tensors.front())) indices.push_back(i);
    }
    return indices;
  }

  void fill(const nb::dict& destinations) const {
    std::vector<Delivery> deliveries;
    Items tensors;
    for (const auto [index, destination] : destinations) {
      const StorageUse& use = uses_.at(nb::cast<std::size_t>(index));
      deliveries.push_back({use.storage, nb::borrow(destination)});
      tensors.push_back(use.tensors.front());
    }
    deliver(deliveries, [&](std::size_t i) { return describe_place(root_.root(), *tensors[i]); });
  }

  nb::object build(const nb::list& buffers, nb::handle hooks) const {
    if (buffers.size() != uses_.size())
      throw nb::value_error("there must be one tensor for each buffer");
    return build_python(root_, uses_, buffers, arrays_, hooks);
  }

 private:
  static const SourceStorage* mappable_storage(const StorageUse& use) {
    const auto* storage = dynamic_cast<const SourceStorage*>(use.storage.get());
    if (!storage || storage->size() == 0 || storage->source().descriptor() < 0) return nullptr;
    const auto is_aligned = [&](const Node* node) {
      return storage->position() % info(node->as<Tensor>()->dtype).size == 0;
    };
    return std::ranges::all_of(use.tensors, is_aligned) ? storage : nullptr;
  }

  Value root_;
  std::vector<StorageUse> uses_;
  BuiltArrays arrays_;
};

void bind_checkpoints(nb::module_& module) {
  module.attr("CHECKPOINT_KEY") = kCheckpointKey;
  module.attr("CHECKPOINT_STATES") =
      std::vector(kCheckpointStates.begin(), kCheckpointStates.end());
  nb::class_<SavedCheckpoint>(module, "SavedCheckpoint")
      .def_ro("fields", &SavedCheckpoint::fields)
      .def_ro("hyperparameters", &SavedCheckpoint::hyperparameters)
      .def_ro("hyperparameters_type", &SavedCheckpoint::hyperparameters_type)
      .def_ro("module_type", &SavedCheckpoint::module_type)
      .def_ro("random_states", &SavedCheckpoint::random_states)
      .def_ro("notes", &SavedCheckpoint::notes)
      .def_ro("state_nodes", &SavedCheckpoint::state_nodes)
      .def_ro("random_states_node", &SavedCheckpoint::random_states_node);
  module.def(
      "take_out",
      [](const Value& state) {
        Graph graph;
        graph.set_root(Copier(graph).copy(*state.node));
        state.node->set(Dict{});
        return state.derive(std::move(graph));
      },
      "state"_a, "Move a value to a graph of its own, and leave an empty dict in its place.");
  module.def(
      "adopt_as_checkpoint",
      [](const Value& root) {
        const auto* dict = root.node->as<Dict>();
        if (!dict || dict->ordered || dict->find(kCheckpointKey)) return;
        root.node->set(lay_out_checkpoint(root.document->file.graph, adopt_as_checkpoint(*dict)));
      },
      "root"_a, "Make a Checkpoint of a plain dict, as flytekit writes it. Anything else stays.");
}

}  // namespace

void bind_loader(nb::module_& module) {
  bind_checkpoints(module);
  nb::class_<BufferLayout>(module, "BufferLayout")
      .def_ro("dtype", &BufferLayout::dtype)
      .def_ro("shape", &BufferLayout::shape)
      .def_ro("strides", &BufferLayout::strides)
      .def_ro("device", &BufferLayout::device);
  static const std::array<PyType_Slot, 2> kSlots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {0, nullptr}}};
  const nb::class_<MappedBytes> mapped(module, "MappedBytes", "A writable buffer, copied on write.",
                                       nb::type_slots(kSlots.data()));
  nb::class_<TensorReader>(module, "TensorReader")
      .def(nb::init<AllocatorFor>(), "allocator_for"_a)
      .def("read", &TensorReader::read, "node"_a, "path"_a,
           "None unless the tensor is plain and dense, and its layout has an allocator.");
  nb::class_<Loader>(
      module, "Loader",
      "Turns a graph into Python values: allocate `buffers()`, `fill()` them, then `build()`.")
      .def(nb::init<Value>(), "root"_a)
      .def("buffers", &Loader::buffers, "One for each storage of tensors.")
      .def_prop_ro("has_arrays", &Loader::has_arrays)
      .def("read_arrays", &Loader::read_arrays, "allocator_for"_a, "NumPy's, before `build()`.")
      .def("map_buffers", &Loader::map_buffers, "The bytes of each buffer that can be mapped.")
      .def("cpu_buffers", &Loader::cpu_buffers,
           "Those that torch needs on the CPU, such as a Checkpoint's random states.")
      .def("fill", &Loader::fill, "destinations"_a,
           "By index. python/bindings/devices.hpp says what a destination is.")
      .def("build", &Loader::build, "buffers"_a, "hooks"_a);
}

}  // namespace tensorkeep::python
