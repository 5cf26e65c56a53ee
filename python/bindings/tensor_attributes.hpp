#pragma once

#include "gil.hpp"

// Looking at torch's tensors through Python, since the core does not link libtorch.
namespace tensorkeep::python {

/// Attribute names, made once for all of a value's tensors.
struct TensorAttributes {
  static nb::object interned(const char* name) { return checked(PyUnicode_InternFromString(name)); }

  nb::object is_cpu = interned("is_cpu");
  nb::object is_cuda = interned("is_cuda");
  nb::object is_nested = interned("is_nested");
  nb::object layout = interned("layout");
  nb::object dtype = interned("dtype");
  nb::object shape = interned("shape");
  nb::object stride = interned("stride");
  nb::object storage_offset = interned("storage_offset");
  nb::object untyped_storage = interned("untyped_storage");
  nb::object requires_grad = interned("requires_grad");
  nb::object is_conj = interned("is_conj");
  nb::object is_neg = interned("is_neg");
  nb::object implementation = interned("_cdata");
  nb::object is_quantized = interned("is_quantized");
  nb::object is_inference = interned("is_inference");
  nb::object data_ptr = interned("data_ptr");
  nb::object itemsize = interned("itemsize");
  nb::object version = interned("_version");
  nb::object dict = interned("__dict__");
};

/// tensorkeep._torch._support.TorchSupport, which documents the fields.
struct TorchSupport {
  explicit TorchSupport(nb::handle support)
      : tensor(support.attr("tensor")),
        parameter(support.attr("parameter")),
        strided(support.attr("strided")),
        describe_storage(support.attr("describe_storage")),
        downloader(support.attr("downloader")),
        address_offset(nb::cast<std::size_t>(support.attr("address_offset"))),
        size_offset(nb::cast<std::size_t>(support.attr("size_offset"))) {}

  nb::object tensor;
  nb::object parameter;
  nb::object strided;
  nb::object describe_storage;
  nb::object downloader;
  std::size_t address_offset;
  std::size_t size_offset;
};

inline Shape to_shape(nb::handle tuple) {
  Shape numbers(PyTuple_Size(tuple.ptr()));
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] = nb::cast<std::int64_t>(
        nb::handle(PyTuple_GetItem(tuple.ptr(), static_cast<Py_ssize_t>(i))));
  }
  return numbers;
}

inline bool is_true(const nb::object& value) { return value.ptr() == Py_True; }

}  // namespace tensorkeep::python
