#include "value.hpp"

#include <optional>
#include <vector>

#include <nanobind/stl/unordered_set.h>

#include "bindings.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/text.hpp"
#include "value/paths.hpp"

namespace tensorkeep::python {
namespace {

nb::object text_to_python(const Text& text) {
  const std::string& utf8 = text.utf8;
  if (PyObject* decoded = PyUnicode_DecodeUTF8(utf8.data(), std::ssize(utf8), "surrogatepass")) {
    return nb::steal(decoded);
  }
  PyErr_Clear();
  if (text.python2) return nb::bytes(utf8.data(), utf8.size());
  throw CorruptError("the pickle is damaged: it has the malformed text " + in_quotes(utf8));
}

std::string_view kind_of(const Node& node) {
  return node.visit(Overloaded{
      [](const List&) { return "list"; },
      [](const Tuple&) { return "tuple"; },
      [](const Set&) { return "set"; },
      [](const Dict&) { return "dict"; },
      [](const Name&) { return "name"; },
      [](const Tensor&) { return "tensor"; },
      [](const Object& object) {
        return object.construction == Construction::Call ? "call" : "new";
      },
      [](const auto&) { return "scalar"; },
  });
}

std::optional<Value> optional(const Value& from, Node* node) {
  return node ? std::optional(from.at(node)) : std::nullopt;
}

std::vector<Value> items_of(const Value& value) {
  const Items* items = sequence_of(*value.node);
  if (const auto* set = value.node->as<Set>()) items = &set->items;
  if (const auto* object = value.node->as<Object>()) items = &object->arguments();
  std::vector<Value> result;
  for (Node* item : items ? *items : Items{}) result.push_back(value.at(item));
  return result;
}

std::vector<std::pair<Value, Value>> pairs_of(const Value& value) {
  std::vector<std::pair<Value, Value>> result;
  if (const auto* dict = value.node->as<Dict>()) {
    for (const auto& [key, member] : dict->pairs)
      result.emplace_back(value.at(key), value.at(member));
  }
  return result;
}

Node* state_of(const Node& node) {
  if (const auto* tensor = node.as<Tensor>()) return tensor->attributes;
  return node.is<Object>() ? node.as<Object>()->state : nullptr;
}

/// Names that are looked for many times.
struct NameSet {
  std::unordered_set<std::string> names;
};

std::vector<std::pair<nb::str, Value>> attributes_among(const Value& value, const NameSet& wanted) {
  std::vector<std::pair<nb::str, Value>> found;
  const auto search = [&](const Node& state) {
    if (!state.is<Dict>()) return;
    for (const auto& [key, member] : state.as<Dict>()->pairs) {
      if (key->is<Text>() && wanted.names.contains(key->as<Text>()->utf8))
        found.emplace_back(to_str(key->as<Text>()->utf8), value.at(member));
    }
  };
  if (Node* state = state_of(*value.node)) {
    search(*state);
    for (const Value& part : items_of(value.at(state))) search(*part.node);
  }
  return found;
}

const Name* name_in(const Node& node) {
  if (const auto* object = node.as<Object>()) return object->callee_name();
  if (const auto* tensor = node.as<Tensor>())
    return tensor->type ? tensor->type->as<Name>() : nullptr;
  return node.as<Name>();
}

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor>(module, "TensorInfo")
      .def_prop_ro("layout", [](const Tensor& tensor) { return name_of(tensor.layout); })
      .def_prop_ro("dtype", [](const Tensor& tensor) { return to_str(dtype_name(tensor)); })
      .def_prop_ro("shape", [](const Tensor& tensor) { return to_tuple(tensor.shape); })
      .def_prop_ro("strides", [](const Tensor& tensor) { return to_tuple(tensor.strides); })
      .def_prop_ro("device", [](const Tensor& tensor) { return to_str(tensor.device); })
      .def_prop_ro("nbytes", &Tensor::nbytes)
      .def_prop_ro("is_array", &Tensor::is_array)
      .def_prop_ro("is_plain", &is_plain)
      .def_ro("offset", &Tensor::offset)
      .def_ro("conjugated", &Tensor::conjugated)
      .def_ro("negated", &Tensor::negated)
      .def_ro("requires_grad", &Tensor::requires_grad)
      .def_ro("is_parameter", &Tensor::is_parameter);
}

}  // namespace

nb::object scalar_to_python(const Node& node) {
  return node.visit(Overloaded{
      [](None) -> nb::object { return nb::none(); },
      [](bool value) -> nb::object { return nb::bool_(value); },
      [](std::int64_t value) -> nb::object { return nb::int_(value); },
      [](double value) -> nb::object { return nb::float_(value); },
      [](const Text& value) { return text_to_python(value); },
      [](const BigInt& value) -> nb::object {
        return nb::handle(&PyLong_Type)
            .attr("from_bytes")(nb::bytes(value.bytes.data(), value.bytes.size()), "little",
                                "signed"_a = true);
      },
      [](const Bytes& value) -> nb::object {
        if (value.is_mutable) return nb::bytearray(value.data.data(), value.data.size());
        return nb::bytes(value.data.data(), value.data.size());
      },
      [](const auto&) { return nb::object(); },
  });
}

void check_ordered_dict_attribute(nb::handle name) {
  if (!PyUnicode_CheckExact(name.ptr()) || nb::hasattr(ordered_dict_class(), name)) {
    throw FormatError("an OrderedDict has an attribute that hides one of its methods");
  }
}

void bind_value(nb::module_& module) {
  bind_tensor(module);
  nb::class_<NameSet>(module, "NameSet")
      .def(nb::init<std::unordered_set<std::string>>(), "names"_a);
  nb::class_<Value>(module, "Node",
                    "One inert value of a graph. What its kind does not have is None, or empty.")
      .def_prop_ro("id", [](const Value& value) { return value.node->id(); })
      .def_prop_ro(
          "kind", [](const Value& value) { return kind_of(*value.node); },
          "One of scalar, list, tuple, set, dict, name, tensor, call and new.")
      .def_prop_ro("items", &items_of,
                   "The members of a list, tuple or set, or the arguments of an object.")
      .def_prop_ro("pairs", &pairs_of)
      .def_prop_ro(
          "tensor", [](const Value& value) { return value.node->as<Tensor>(); },
          nb::sig("def tensor(self) -> TensorInfo | None"))
      .def_prop_ro(
          "scalar",
          [](const Value& value) {
            const nb::object scalar = scalar_to_python(*value.node);
            return scalar.is_valid() ? scalar : nb::none();
          },
          nb::sig("def scalar(self) -> typing.Any"))
      .def_prop_ro(
          "name",
          [](const Value& value) {
            const Name* name = name_in(*value.node);
            return name ? std::optional(to_str(name->dotted())) : std::nullopt;
          },
          "The dotted name of a name, an object's class or function, or a tensor's subclass.")
      .def_prop_ro(
          "module",
          [](const Value& value) {
            const Name* name = name_in(*value.node);
            return name ? std::optional(to_str(name->module)) : std::nullopt;
          },
          "The part of `name` that is a module.")
      .def_prop_ro("callee",
                   [](const Value& value) {
                     const auto* object = value.node->as<Object>();
                     return optional(value, object ? object->callee : nullptr);
                   })
      .def_prop_ro("state",
                   [](const Value& value) { return optional(value, state_of(*value.node)); })
      .def_prop_ro("state_setter",
                   [](const Value& value) {
                     const auto* object = value.node->as<Object>();
                     return optional(value, object ? object->state_setter : nullptr);
                   })
      .def("attributes_among", &attributes_among, "names"_a,
           "Those in an object's or tensor's state, slots too, that have one of these names.")
      .def("get",
           [](const Value& value, std::string_view key) {
             const auto* dict = value.node->as<Dict>();
             return optional(value, dict ? dict->find(key) : nullptr);
           })
      .def("place", [](const Value& value) { return describe_place(value.root(), *value.node); });
}

}  // namespace tensorkeep::python
