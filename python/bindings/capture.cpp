#include <optional>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "base/depth_guard.hpp"
#include "base/scratch.hpp"
#include "bindings.hpp"
#include "devices.hpp"
#include "formats/pickle/python_types.hpp"
#include "formats/torch/types.hpp"
#include "io/movable_memory.hpp"
#include "tensor_attributes.hpp"
#include "tensorkeep/checkpoint.hpp"
#include "value.hpp"
#include "value/budget.hpp"
#include "value/numpy.hpp"
#include "value/paths.hpp"

namespace tensorkeep::python {
namespace {

// What Python says a value is, if it is not a built-in container or an ordinary tensor.
struct NameForm {
  nb::str module;
  nb::str qualname;
};

struct StorageForm {
  nb::object untyped;
  nb::object dtype;
};

struct ArrayForm {
  nb::object view;  ///< A memoryview that is dense in C's order or Fortran's.
  std::string dtype;
  bool is_numpy2;
};

struct ObjectForm {
  bool is_new;
  nb::object callee;
  nb::object args;
  nb::object kwargs;
  nb::object items;
  nb::object pairs;
  nb::object state;
  nb::object state_setter;
};

struct CheckpointForm {
  nb::dict fields;
  nb::object hyperparameters;
  nb::object hyperparameters_type;
  nb::object module_type;
  nb::object random_states;
  nb::object notes;
};

class Capturer {
 public:
  explicit Capturer(nb::handle hooks) : hooks_(hooks) {
    const nb::object support = hooks.attr("torch_support")();
    if (!support.is_none()) torch_.emplace(support);
  }

  Value run(nb::handle value) {
    graph_.set_root(visit(value));
    if (failure_) {
      const std::string place = describe_place(*graph_.root(), *failure_->node);
      hooks_.attr("refuse")(place, failure_->value, failure_->error);
    }
    return Value::root_of({{.graph = std::move(graph_)}, share(alive_)});
  }

 private:
  struct Captured {
    StoragePtr storage;
    std::string device;
    MovableMemory memory;
  };

  struct Failure {
    Node* node;
    nb::object value;
    nb::object error;
  };

  Node* visit(nb::handle value) {
    if (Node* scalar = visit_small(value)) return scalar;
    if (const auto known = memo_.find(value.ptr()); known != memo_.end()) return known->second;
    const DepthGuard<UnsavableError> guard(depth_);
    // Kept alive, so that no later value can get its address.
    alive_.append(value);
    Node* node = memo_[value.ptr()] = graph_.add(None{});
    // The walk goes on after a failure: the path can be told only from the finished graph.
    try {
      fill(*node, value);
    } catch (nb::python_error& error) {
      if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
      fail(*node, value, nb::borrow(error.value()));
    } catch (const CorruptError& error) {
      fail(*node, value, nb::handle(PyExc_ValueError)(error.what()));
    } catch (const FormatError& error) {
      fail(*node, value, nb::handle(PyExc_ValueError)(error.what()));
    }
    return node;
  }

  void fail(Node& node, nb::handle value, nb::object error) {
    node.set(None{});
    if (!failure_) failure_ = {&node, nb::borrow(value), std::move(error)};
  }

  // For values whose identity does not matter. Null for any other.
  Node* visit_small(nb::handle value) {
    PyObject* object = value.ptr();
    if (value.is_none()) return graph_.add(None{});
    if (PyBool_Check(object)) return graph_.add(object == Py_True);
    if (PyFloat_CheckExact(object)) return graph_.add(PyFloat_AsDouble(object));
    // Keys, mostly. The writer finds equal strings by itself.
    if (PyUnicode_CheckExact(object) && std::cmp_less(PyUnicode_GetLength(object), kShortString)) {
      std::string utf8 = to_utf8(value);
      if (utf8.size() < kShortString) return graph_.add(Text{std::move(utf8)});
    }
    if (!PyLong_CheckExact(object)) return nullptr;
    int overflow = 0;
    const std::int64_t small = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow == 0) return graph_.add(small);
    const nb::object magnitude = overflow < 0 ? ~value : nb::borrow(value);
    const std::size_t size = nb::cast<std::size_t>(magnitude.attr("bit_length")()) / 8 + 1;
    const nb::bytes bytes(value.attr("to_bytes")(size, "little", "signed"_a = true));
    return graph_.add(BigInt{{bytes.c_str(), bytes.size()}});
  }

  void fill(Node& node, nb::handle value) {
    PyObject* object = value.ptr();
    if (PyUnicode_CheckExact(object)) return node.set(Text{to_utf8(value)});
    if (PyBytes_CheckExact(object)) {
      return node.set(Bytes{{PyBytes_AsString(object), nb::len(value)}});
    }
    if (PyByteArray_CheckExact(object)) {
      return node.set(Bytes{{PyByteArray_AsString(object), nb::len(value)}, true});
    }
    if (PyList_CheckExact(object)) return node.set(List{visit_items(value)});
    if (PyTuple_CheckExact(object)) return node.set(Tuple{visit_items(value)});
    if (PyAnySet_CheckExact(object)) {
      return node.set(Set{visit_items(value), PyFrozenSet_CheckExact(object) != 0});
    }
    if (PyDict_CheckExact(object)) return node.set(Dict{visit_pairs(value.attr("items")())});
    if (value.type().is(ordered_dict_)) {
      for (const nb::handle name : value.attr(names_.dict)) check_ordered_dict_attribute(name);
      return node.set(Dict{visit_pairs(value.attr("items")()), true, visit_attributes(value)});
    }
    if (!fill_ordinary_tensor(node, value)) fill_reduced(node, value);
  }

  Items visit_items(nb::handle iterable) {
    Items items;
    for (const nb::handle item : iterable) items.push_back(visit(item));
    return items;
  }

  Pairs visit_pairs(nb::handle iterable) {
    Pairs pairs;
    for (const nb::handle pair : iterable) {
      Node* key = visit(nb::object(pair[0]));
      pairs.emplace_back(key, visit(nb::object(pair[1])));
    }
    return pairs;
  }

  Node* visit_optional(const nb::object& value) { return value.is_none() ? nullptr : visit(value); }

  Node* visit_attributes(nb::handle value) {
    const nb::object attributes = value.attr(names_.dict);
    return nb::len(attributes) == 0 ? nullptr : visit(attributes);
  }

  // Most tensors are described here, at a fraction of the cost of their __reduce_ex__.
  bool fill_ordinary_tensor(Node& node, nb::handle value) {
    if (!torch_) return false;
    const TorchSupport& torch = *torch_;
    const bool is_parameter = value.type().is(torch.parameter);
    if (!is_parameter && !value.type().is(torch.tensor)) return false;
    const bool is_cpu = is_true(value.attr(names_.is_cpu));
    if (!(is_cpu || is_true(value.attr(names_.is_cuda))) ||
        !value.attr(names_.layout).is(torch.strided) || is_true(value.attr(names_.is_nested))) {
      return false;
    }
    const DType dtype = dtype_of(value.attr(names_.dtype));
    if (info(dtype).category == Category::Quantized) return false;
    Tensor tensor{.dtype = dtype,
                  .conjugated = is_true(value.attr(names_.is_conj)()),
                  .negated = is_true(value.attr(names_.is_neg)()),
                  .requires_grad = is_true(value.attr(names_.requires_grad)),
                  .is_parameter = is_parameter,
                  .shape = to_shape(nb::object(value.attr(names_.shape))),
                  .strides = to_shape(value.attr(names_.stride)()),
                  .offset = nb::cast<std::int64_t>(value.attr(names_.storage_offset)())};
    const Captured& captured = storage_of(torch, value.attr(names_.untyped_storage)(), is_cpu);
    tensor.storage = captured.storage;
    tensor.device = captured.device;
    check_bounds(tensor);
    tensor.attributes = visit_attributes(value);
    node.set(std::move(tensor));
    return true;
  }

  DType dtype_of(const nb::object& dtype) {
    if (const auto known = dtypes_.find(dtype.ptr()); known != dtypes_.end()) return known->second;
    const std::string name = to_utf8(nb::str(dtype));
    const auto found = dtype_named(std::string_view(name).substr(name.find('.') + 1));
    if (!found) throw FormatError("the torch format has no place for " + name);
    return dtypes_[dtype.ptr()] = *found;
  }

  // share_memory_() and resize_() move a storage's bytes, and the latter does not hold the GIL. So
  // no address is kept: each read looks it up in the StorageImpl, which lives as long as `untyped`.
  const Captured& storage_of(const TorchSupport& torch, const nb::object& untyped,
                             bool is_cpu = false) {
    const auto* implementation = static_cast<const std::byte*>(
        PyLong_AsVoidPtr(nb::object(untyped.attr(names_.implementation)).ptr()));
    if (const auto known = storages_.find(implementation); known != storages_.end()) {
      return known->second;
    }
    alive_.append(untyped);
    const MovableMemory memory{
        reinterpret_cast<const std::byte* const*>(implementation + torch.address_offset),
        reinterpret_cast<const std::uint64_t*>(implementation + torch.size_offset)};
    std::string device = "cpu";
    if (!is_cpu || !memory.address()) device = to_utf8(torch.describe_storage(untyped));
    StoragePtr storage = device == "cpu" ? borrow_movable(memory, fault_guard_)
                                         : on_device(torch, device, untyped, memory.size());
    Captured& captured = storages_[implementation];
    captured = {std::move(storage), std::move(device), memory};
    share_with_alias(captured);
    return captured;
  }

  StoragePtr on_device(const TorchSupport& torch, const std::string& name,
                       const nb::object& untyped, std::uint64_t size) {
    auto& [downloader, downloads] = devices_[name];
    if (!downloads) {
      downloader = torch.downloader(name);
      downloads = make_downloads(downloader);
    }
    return downloads->add(nb::cast<std::size_t>(downloader.attr("add")(untyped)), size);
  }

  // Two of torch's storages may be over the same memory, as after two calls of from_numpy().
  void share_with_alias(Captured& captured) {
    const std::byte* address = captured.memory.address();
    const std::uint64_t size = captured.storage->size();
    if (size == 0) return;
    const Captured*& earlier = by_address_[address];
    const bool is_alias = earlier && earlier->memory.address() == address &&
                          earlier->storage->size() == size && earlier->device == captured.device;
    if (is_alias) {
      captured.storage = earlier->storage;
    } else {
      earlier = &captured;
    }
  }

  void fill_reduced(Node& node, nb::handle value) {
    const nb::object form = hooks_.attr("reduce")(value);
    if (nb::isinstance<ObjectForm>(form)) return fill_object(node, nb::cast<ObjectForm&>(form));
    if (nb::isinstance<ArrayForm>(form)) return fill_array(node, nb::cast<ArrayForm&>(form));
    if (nb::isinstance<CheckpointForm>(form))
      return fill_checkpoint(node, nb::cast<CheckpointForm&>(form));
    if (nb::isinstance<StorageForm>(form) && torch_) {
      const auto& [untyped, dtype] = nb::cast<StorageForm&>(form);
      const Captured& captured = storage_of(*torch_, untyped);
      return node.set(raw_storage(
          captured.storage, dtype.is_none() ? DType::UInt8 : dtype_of(dtype), captured.device));
    }
    const auto& name = nb::cast<NameForm&>(form);
    node.set(Name{to_utf8(name.module), to_utf8(name.qualname)});
  }

  void fill_array(Node& node, const ArrayForm& form) {
    alive_.append(form.view);
    const Shape shape = to_shape(nb::object(form.view.attr(names_.shape)));
    const bool is_fortran = !is_true(form.view.attr("c_contiguous"));
    Tensor tensor{.dtype = dtype_named(form.dtype).value_or(DType::UInt8),
                  .array = form.is_numpy2 ? ArrayKind::Numpy2 : ArrayKind::Numpy1,
                  .shape = shape,
                  .strides = is_fortran ? fortran_strides(shape) : contiguous_strides(shape),
                  .storage = borrow(memory_of(form.view))};
    node.set(std::move(tensor));
  }

  void fill_checkpoint(Node& node, const CheckpointForm& form) {
    CheckpointContent content{.fields = visit_pairs(form.fields.items()),
                              .hyperparameters_type = visit_optional(form.hyperparameters_type),
                              .module_type = visit_optional(form.module_type),
                              .random_states = visit_optional(form.random_states),
                              .notes = visit_optional(form.notes)};
    if (!form.hyperparameters.is_none())
      content.hyperparameters = visit_pairs(form.hyperparameters.attr("items")());
    node.set(lay_out_checkpoint(graph_, content));
  }

  void fill_object(Node& node, const ObjectForm& form) {
    Object object{.construction = form.is_new ? Construction::New : Construction::Call,
                  .callee = visit(form.callee),
                  .args = graph_.add(Tuple{visit_items(form.args)}),
                  .kwargs = visit_optional(form.kwargs),
                  .items = visit_items(form.items),
                  .pairs = visit_pairs(form.pairs),
                  .state = visit_optional(form.state),
                  .state_setter = visit_optional(form.state_setter)};
    const bool only_arguments = object.items.empty() && object.pairs.empty() && !object.state;
    node.set(std::move(object));
    if (only_arguments) simplify_python_type(node, graph_);
    if (only_arguments && node.is<Object>()) simplify_tensor(node, graph_);
  }

  nb::handle hooks_;
  std::optional<TorchSupport> torch_;  ///< None unless torch is imported.
  TensorAttributes names_;
  nb::object ordered_dict_ = ordered_dict_class();
  Graph graph_;
  nb::list alive_;
  ScratchMap<PyObject*, Node*> memo_;
  std::unordered_map<PyObject*, DType> dtypes_;
  ScratchMap<const std::byte*, Captured> storages_;  ///< By the address of the StorageImpl.
  ScratchMap<const std::byte*, const Captured*> by_address_;
  std::shared_ptr<const FaultGuard> fault_guard_ = std::make_shared<FaultGuard>();
  std::unordered_map<std::string, std::pair<nb::object, std::shared_ptr<Downloads>>> devices_;
  std::optional<Failure> failure_;
  int depth_ = 0;
};

}  // namespace

void bind_capture(nb::module_& module) {
  using nb::object;
  nb::class_<NameForm>(module, "NameForm")
      .def(nb::init<nb::str, nb::str>(), "module"_a, "qualname"_a);
  nb::class_<StorageForm>(module, "StorageForm")
      .def(nb::init<object, object>(), "untyped"_a, "dtype"_a.none());
  nb::class_<ArrayForm>(module, "ArrayForm")
      .def(nb::init<object, std::string, bool>(), "view"_a, "dtype"_a, "is_numpy2"_a);
  nb::class_<ObjectForm>(module, "ObjectForm")
      .def(nb::init<bool, object, object, object, object, object, object, object>(), nb::kw_only(),
           "is_new"_a, "callee"_a, "args"_a, "kwargs"_a.none(), "items"_a, "pairs"_a,
           "state"_a.none(), "state_setter"_a.none());
  nb::class_<CheckpointForm>(module, "CheckpointForm")
      .def(nb::init<nb::dict, object, object, object, object, object>(), nb::kw_only(), "fields"_a,
           "hyperparameters"_a.none(), "hyperparameters_type"_a.none(), "module_type"_a.none(),
           "random_states"_a.none(), "notes"_a.none());
  module.def(
      "capture", [](nb::handle value, nb::handle hooks) { return Capturer(hooks).run(value); },
      "value"_a.none(), "hooks"_a, "The graph of a Python value. Its tensors borrow their memory.");
}

}  // namespace tensorkeep::python
