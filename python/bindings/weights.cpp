#include "model/weights.hpp"

#include <nanobind/stl/tuple.h>

#include "bindings.hpp"
#include "devices.hpp"
#include "model/structure.hpp"
#include "tensorkeep/match.hpp"
#include "value.hpp"
#include "value/numbers.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep::python {
namespace {

using Span = std::tuple<std::int64_t, std::int64_t, std::int64_t>;

struct DenseRead {
  Value tensor;
  Shape strides;
  nb::object destination;
  std::optional<std::string> dtype;  ///< To cast to.
};

std::optional<DType> dtype_of_name(const std::optional<std::string>& name) {
  return name ? dtype_named(*name) : std::nullopt;
}

void read_into(const std::vector<DenseRead>& requests) {
  std::vector<Delivery> deliveries;
  for (const auto& [value, strides, destination, dtype] : requests) {
    const auto* tensor = value.node->as<Tensor>();
    if (!tensor || !tensor->storage || strides.size() != tensor->shape.size()) {
      throw nb::value_error("only a strided tensor can be read into memory of the same rank");
    }
    const DType wanted = dtype_of_name(dtype).value_or(tensor->dtype);
    deliveries.push_back({cast(values_of(*tensor, strides), tensor->dtype, wanted), destination});
  }
  deliver(deliveries, [&](std::size_t i) {
    return describe_place(requests[i].tensor.root(), *requests[i].tensor.node);
  });
}

void bind_finding(nb::module_& module) {
  module.def(
      "find_weights",
      [](const Value& root, const std::optional<std::string>& key) {
        return root.derive(find_weights(*root.node, key));
      },
      "root"_a, "key"_a.none());
  module.def(
      "plain_values",
      [](const Value& root, const nb::typed<nb::dict, nb::str, Value>& values) {
        std::vector<NamedNode> named;
        for (const auto [name, value] : values)
          named.push_back({to_utf8(name), nb::cast<Value&>(value).node});
        const auto* dict = root.node->as<Dict>();
        return root.derive(plain_values(named, dict ? dict->attributes : nullptr));
      },
      "root"_a, "values"_a,
      "An OrderedDict of some of the values under `root`, with tensors that need no class.");
  module.def(
      "parts_of",
      [](const Value& tensor, const std::vector<std::vector<Span>>& parts) {
        if (!tensor.node->is<Tensor>()) throw nb::type_error("only a tensor has parts");
        Graph views;
        std::vector<NamedNode> named;
        for (const std::vector<Span>& spans : parts) {
          std::vector<Range> ranges;
          for (const auto& [first, count, step] : spans) ranges.push_back({first, count, step});
          Tensor part = part_of(*tensor.node->as<Tensor>(), ranges);
          part.type = part.attributes = nullptr;
          named.push_back({std::to_string(named.size()), views.add(std::move(part))});
        }
        return tensor.derive(plain_values(named));
      },
      "tensor"_a, "parts"_a,
      "An OrderedDict of views of a plain tensor. Each has (first, count, step) for each "
      "dimension.");
  module.def(
      "copy_as_root",
      [](const Value& value) {
        Graph graph;
        graph.set_root(Copier(graph).copy(*value.node));
        return value.derive(std::move(graph));
      },
      "node"_a);
}

// Whoever passes a node in one of these keeps its graph alive for as long as the result is used.
void bind_plan_inputs(nb::module_& module) {
  nb::class_<SavedWeight>(module, "SavedWeight")
      .def(
          "__init__",
          [](SavedWeight* self, const nb::str& name, std::optional<Shape> shape,
             const std::optional<Value>& tensor) {
            new (self) SavedWeight{to_utf8(name), std::move(shape),
                                   tensor && tensor->node->is<Tensor>() ? tensor->node : nullptr};
          },
          "name"_a, "shape"_a.none(), "tensor"_a.none());
  nb::class_<ModuleWeight>(module, "ModuleWeight")
      .def(
          "__init__",
          [](ModuleWeight* self, const nb::str& name, std::optional<Shape> shape, std::size_t tie,
             const std::optional<std::string>& dtype, bool is_plain) {
            new (self)
                ModuleWeight{to_utf8(name), std::move(shape), tie, dtype_of_name(dtype), is_plain};
          },
          "name"_a, "shape"_a = nb::none(), "tie"_a = 0, "dtype"_a = nb::none(),
          "is_plain"_a = false);
  nb::class_<FillRules>(module, "FillRules")
      .def(nb::init<bool, std::vector<std::string>, std::vector<std::string>, Selection, bool>(),
           "strict"_a, "matching_themselves"_a, "converting_themselves"_a, "selection"_a,
           "skip_misshapen"_a);
  nb::class_<Assignment>(module, "Assignment")
      .def(
          "__init__",
          [](Assignment* self, const nb::str& name, const Value& saved, const std::string& dtype,
             std::size_t tie) {
            new (self) Assignment{to_utf8(name), saved.node, dtype_named(dtype), tie};
          },
          "name"_a, "saved"_a, "dtype"_a, "tie"_a);
}

void bind_plan(nb::module_& module) {
  nb::class_<WeightMatch>(module, "WeightMatch")
      .def_ro("names", &WeightMatch::names)
      .def_ro("missing", &WeightMatch::missing)
      .def_ro("unexpected", &WeightMatch::unexpected)
      .def_ro("skipped", &WeightMatch::skipped)
      .def_ro("is_skipped", &WeightMatch::is_skipped)
      .def_ro("misshapen", &WeightMatch::misshapen);
  nb::class_<FillPlan::Step>(module, "FillStep")
      .def_ro("target", &FillPlan::Step::target)
      .def_ro("source", &FillPlan::Step::source)
      .def_ro("is_direct", &FillPlan::Step::is_direct)
      .def_ro("is_repeat", &FillPlan::Step::is_repeat);
  nb::class_<FillPlan>(module, "FillPlan",
                       "include/tensorkeep/match.hpp documents it and its parts.")
      .def(nb::init<std::vector<SavedWeight>, std::vector<ModuleWeight>, FillRules>(), "saved"_a,
           "module"_a, "rules"_a)
      .def_prop_ro("does_not_fit",
                   [](const FillPlan& self) { return self.fit() == FillPlan::Fit::DoesNotFit; })
      .def_prop_ro("is_in_doubt",
                   [](const FillPlan& self) { return self.fit() == FillPlan::Fit::InDoubt; })
      .def_prop_ro("match", &FillPlan::match)
      .def_prop_ro("cause_of_mismatch",
                   [](const FillPlan& self) { return self.mismatch().cause(); })
      .def("steps", &FillPlan::steps)
      .def("offered", &FillPlan::offered)
      .def(
          "check",
          [](const FillPlan& self, bool verify) {
            without_gil(
                [&] { self.check(verify ? FillPlan::Verify::Direct : FillPlan::Verify::None); });
          },
          "verify"_a);
  module.def(
      "check_assignments",
      [](const std::vector<Assignment>& assignments) {
        without_gil([&] { check_assignments(assignments); });
      },
      "assignments"_a);
}

void bind_structure(nb::module_& module) {
  module.def(
      "hollow_out",
      [](const Value& root) {
        Pairs& parts = root.node->as<Dict>()->pairs;
        Node*& holes = parts.at(1).second;
        if (!holes->is<Dict>()) throw nb::type_error("state_dict() must return a dict");
        holes = hollow_out(root.document->file.graph, *parts[0].second, *holes->as<Dict>());
        return root;
      },
      "root"_a,
      "Turn a dict of a module and its state dict, `holes`, into the module without its weights, "
      "and a list.");
  module.def(
      "fill_holes",
      [](const Value& root, const Value& weights) {
        const Items* holes = sequence_of(*root.node->as<Dict>()->find("holes"));
        if (!holes || !weights.node->is<Dict>())
          throw CorruptError("it has no list of weights, or they are not a state dict");
        fill_holes(*holes, *weights.node->as<Dict>());
      },
      "root"_a, "weights"_a, "Give such a structure the tensors of a state dict.");
  module.def(
      "with_classes_by_name",
      [](const Value& root) {
        std::optional<Graph> named = with_classes_by_name(root.document->file.graph);
        return named ? root.derive(std::move(*named)) : root;
      },
      "root"_a,
      "The value with names in place of the classes that cloudpickle or dill stored as code.");
}

}  // namespace

void bind_weights(nb::module_& module) {
  bind_finding(module);
  bind_plan_inputs(module);
  bind_plan(module);
  bind_structure(module);
  nb::class_<DenseRead>(
      module, "DenseRead",
      "The values of a tensor, laid out by dense strides, go to a destination as in Loader.fill.")
      .def(nb::init<Value, Shape, nb::object, std::optional<std::string>>(), "tensor"_a,
           "strides"_a, "destination"_a, "dtype"_a = nb::none());
  module.def("read_into", &read_into, "requests"_a);
}

}  // namespace tensorkeep::python
