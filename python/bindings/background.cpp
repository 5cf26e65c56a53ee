#include <cstdio>
#include <cstdlib>

#include "bindings.hpp"
#include "io/snapshot.hpp"
#include "value.hpp"
#include "value/views.hpp"

// The core's part of background saves. tensorkeep._io._background has the rest.
namespace tensorkeep::python {
namespace {

struct CopiedBytes {
  StoragePtr bytes;
};

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Storage& bytes = *nb::inst_ptr<CopiedBytes>(self)->bytes;
  // torch wants a buffer that it may write to.
  return PyBuffer_FillInfo(view, self, const_cast<std::byte*>(bytes.data()),
                           static_cast<Py_ssize_t>(bytes.size()), 0, flags);
}

std::vector<CopiedBytes> snapshot_values(const Value& tensors) {
  std::vector<StoragePtr> values;
  for (const Node* node : tensors.node->as<List>()->items)
    values.push_back(row_major(*node->as<Tensor>()));
  std::vector<CopiedBytes> copies;
  for (StoragePtr& copy : without_handlers([&] { return snapshot(values); }))
    copies.push_back({std::move(copy)});
  return copies;
}

// Python ignores what its exit handlers raise. This runs after all of them.
void fail_at_exit() {
  std::atexit([] {
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  });
}

}  // namespace

void bind_background(nb::module_& module) {
  static const std::array<PyType_Slot, 2> kSlots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {0, nullptr}}};
  const nb::class_<CopiedBytes> copied(module, "CopiedBytes", "A buffer in a snapshot's memory.",
                                       nb::type_slots(kSlots.data()));
  module.def(
      "snapshot",
      [](const Value& root) {
        return Value::root_of(
            {{.graph = without_handlers([&] { return snapshot(root.document->file.graph); })}});
      },
      "root"_a, "src/io/snapshot.hpp documents it.");
  module.def("snapshot_values", &snapshot_values, "tensors"_a,
             "The same for a list of plain tensors: the values of each, in row-major order.");
  module.def("release_snapshot_memory", &release_snapshot_memory);
  module.def("fail_at_exit", &fail_at_exit, "Make the process's exit status 1.");
}

}  // namespace tensorkeep::python
