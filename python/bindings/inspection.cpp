#include "bindings.hpp"
#include "model/audit.hpp"
#include "tensorkeep/inspect.hpp"
#include "tensorkeep/text.hpp"
#include "tensorkeep/walk.hpp"
#include "value.hpp"

namespace tensorkeep::python {
namespace {

struct Audited {
  Value root;
  Audit found;

  std::vector<Value> values_of(const Items& nodes) const {
    std::vector<Value> values;
    for (Node* node : nodes) values.push_back(root.at(node));
    return values;
  }
};

nb::typed<nb::set, int> ids_of(const Items& nodes) {
  nb::set ids;
  for (const Node* node : nodes) ids.add(node->id());
  return ids;
}

}  // namespace

void bind_inspection(nb::module_& module) {
  nb::class_<Audited>(module, "Audit", "src/model/audit.hpp documents its fields.")
      .def(
          "__init__",
          [](Audited* self, const Value& root) {
            new (self) Audited{root, audit(root.document->file.graph)};
          },
          "root"_a)
      .def("instances", [](const Audited& self) { return self.values_of(self.found.instances); })
      .def("references", [](const Audited& self) { return self.values_of(self.found.references); })
      .def("hashed_ids", [](const Audited& self) { return ids_of(self.found.hashed); })
      .def("ids_used_as_data", [](const Audited& self) { return ids_of(self.found.used_as_data); });
  module.def(
      "names_under",
      [](const Value& root) {
        std::vector<nb::str> names;
        for (const std::string& name : names_under(*root.node)) names.push_back(to_str(name));
        return names;
      },
      "node"_a, "Of every class, function and constant in the value.");
  module.def(
      "named_tensors",
      [](const Value& root) -> nb::typed<nb::dict, nb::str, Value> {
        nb::dict tensors;
        for (const auto& [path, node] : named_tensors(*root.node))
          tensors[to_str(path)] = root.at(node);
        return tensors;
      },
      "root"_a);
  module.def("printable", [](const nb::str& text) { return printable(to_utf8(text)); }, "text"_a);
  module.def(
      "digest", [](const Value& root) { return without_gil([&] { return digest(*root.node); }); },
      "root"_a);
}

}  // namespace tensorkeep::python
