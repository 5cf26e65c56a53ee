#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <csignal>

#include "io/parallel.hpp"
#include "tensorkeep/value.hpp"

// The boundary between code that holds the GIL and the core, which runs without it.
namespace tensorkeep::python {

namespace nb = nanobind;
using namespace nb::literals;

/// For signatures.
using IntTuple = nb::typed<nb::tuple, int, nb::ellipsis>;

/// While it lives, the GIL is released. Ctrl-C, or any signal whose handler raises, stops the work.
class WithoutGil {
  nb::gil_scoped_release released_;
  InterruptScope interruptible_{[] {
    const nb::gil_scoped_acquire held;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }};
};

template <class Action>
decltype(auto) without_gil(const Action& action) {
  const WithoutGil released;
  return action();
}

/// The same for an action that holds locks. Only a plain Ctrl-C stops it, and other handlers run
/// afterwards, because one that saves a last checkpoint would wait for those locks forever.
template <class Action>
decltype(auto) without_handlers(const Action& action) {
  const nb::module_ signal = nb::module_::import_("_signal");
  const bool is_plain = nb::object(signal.attr("getsignal")(SIGINT))
                            .is(nb::object(signal.attr("default_int_handler")));
  const nb::gil_scoped_release released;
  const InterruptScope interruptible([is_plain] {
    const nb::gil_scoped_acquire held;
    if (!is_plain || PyOS_InterruptOccurred() == 0) return;
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw nb::python_error();
  });
  return action();
}

/// A reference to a Python object that may be copied and dropped without the GIL.
using Shared = std::shared_ptr<const nb::object>;

inline Shared share(nb::handle object) {
  return {new nb::object(nb::borrow(object)), [](const nb::object* held) {
            const nb::gil_scoped_acquire gil;
            delete held;
          }};
}

/// Takes over a new reference from the C API, or throws the error that it set.
inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

/// Calls `use` with a memoryview of `bytes`, which is invalid afterwards even if `use` kept it.
template <class Byte, class Use>
nb::object with_memoryview(std::span<Byte> bytes, const Use& use) {
  struct Releaser {
    nb::object view;
    ~Releaser() {
      const nb::error_scope pending;
      Py_XDECREF(PyObject_CallMethod(view.ptr(), "release", nullptr));
      PyErr_Clear();
    }
  };
  const Releaser releaser{checked(PyMemoryView_FromMemory(
      reinterpret_cast<char*>(const_cast<std::byte*>(bytes.data())), std::ssize(bytes),
      std::is_const_v<Byte> ? PyBUF_READ : PyBUF_WRITE))};
  return use(releaser.view);
}

/// As pickle does, this lets lone surrogates through.
inline std::string to_utf8(nb::handle text) {
  Py_ssize_t size = 0;
  if (const char* utf8 = PyUnicode_AsUTF8AndSize(text.ptr(), &size))
    return {utf8, static_cast<std::size_t>(size)};
  PyErr_Clear();
  const nb::bytes bytes(checked(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass")));
  return {bytes.c_str(), bytes.size()};
}

/// A name from a file as a str, whatever its bytes are.
inline nb::str to_str(std::string_view utf8) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size follows it.
  PyObject* text = PyUnicode_DecodeUTF8(utf8.data(), std::ssize(utf8), "backslashreplace");
  return nb::borrow<nb::str>(checked(text));
}

inline std::byte* address_in(nb::handle number) {
  return static_cast<std::byte*>(PyLong_AsVoidPtr(number.ptr()));
}

inline IntTuple to_tuple(const Shape& numbers) {
  const nb::object tuple = checked(PyTuple_New(std::ssize(numbers)));
  for (Py_ssize_t i = 0; i < std::ssize(numbers); ++i) {
    PyTuple_SetItem(tuple.ptr(), i, nb::int_(numbers[i]).release().ptr());
  }
  return nb::borrow<nb::tuple>(tuple);
}

inline nb::object ordered_dict_class() {
  return nb::module_::import_("collections").attr("OrderedDict");
}

/// The bytes of a dense array or memoryview, whose owner must keep them where they are.
inline std::span<std::byte> memory_of(nb::handle array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0) throw nb::python_error();
  const std::span memory(static_cast<std::byte*>(view.buf), view.len);
  PyBuffer_Release(&view);
  return memory;
}

/// One of the exception classes in tensorkeep._errors.
inline nb::object error_class(const char* name) {
  return nb::module_::import_("tensorkeep._errors").attr(name);
}

}  // namespace tensorkeep::python
