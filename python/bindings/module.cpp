#include <filesystem>
#include <optional>

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/text.hpp"
#include "capture.hpp"
#include "dcp.hpp"
#include "inspect/digest.hpp"
#include "loader.hpp"
#include "model/audit.hpp"
#include "model/structure.hpp"
#include "model/weights.hpp"
#include "report/html.hpp"
#include "store.hpp"
#include "streams.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/match.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

// python/tensorkeep/_core.pyi documents every name that is bound here.
namespace tensorkeep::python {
namespace {

using namespace nb::literals;

void raise_os_error(const std::filesystem::filesystem_error& error) {
  const nb::object path = checked(PyUnicode_DecodeFSDefault(error.path1().c_str()));
  const nb::object raised = nb::handle(PyExc_OSError)(error.code().value(), cause_of(error), path);
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  const auto raise = [](const char* type, const Error& error) {
    PyErr_SetObject(error_class(type).ptr(), to_str(error.what()).ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const CorruptError& error) {
    raise("CorruptError", error);
  } catch (const FormatError& error) {
    raise("FormatError", error);
  } catch (const MismatchError& error) {
    raise("MismatchError", error);
  } catch (const UnsavableError& error) {
    raise("UnsavableError", error);
  } catch (const std::filesystem::filesystem_error& error) {
    raise_os_error(error);
  }
}

std::vector<Value> values_at(const Value& from, const Items& nodes) {
  std::vector<Value> values;
  for (Node* node : nodes) values.push_back(from.at(node));
  return values;
}

nb::set ids_of(const Items& nodes) {
  nb::set ids;
  for (const Node* node : nodes) ids.add(node->id());
  return ids;
}

void bind_files(nb::module_& module) {
  module.def("capture", &capture, "value"_a.none(), "hooks"_a);
  module.def(
      "write",
      [](const Value& root, nb::handle target, bool safetensors, const Metadata& metadata) {
        const auto open = make_sink_opener(target);
        const Format format = safetensors ? Format::Safetensors : Format::TorchZip;
        without_gil([&] { write_file(*root.node, format, open, metadata); });
      },
      "root"_a, "target"_a, "safetensors"_a = false, "metadata"_a = Metadata());
  module.def("names_safetensors",
             [](const nb::str& name) { return format_for(to_utf8(name)) == Format::Safetensors; });
  module.def("metadata", [](const Value& root) { return root.document->file.metadata; });
  module.def("read", [](nb::handle target, bool verify) {
    File file = read_target(target, verify);
    const std::string_view format = name_of(file.format);
    const std::uint64_t size = file.size;
    return std::tuple(Value::root_of({std::move(file)}), format, size);
  });
  nb::class_<Loader>(module, "Loader")
      .def(nb::init<Value>())
      .def("buffers", &Loader::buffers)
      .def("file_offsets", &Loader::file_offsets)
      .def("cpu_buffers", &Loader::cpu_buffers)
      .def("fill", &Loader::fill)
      .def("build", &Loader::build);
}

void bind_inspection(nb::module_& module) {
  module.def("printable", [](const nb::str& text) { return printable(to_utf8(text)); });
  module.def("progress_line", &progress_line);
  module.def("render_html", [](const Value& root) {
    return without_gil([&] { return render_html(root.document->file); });
  });
  module.def("digest",
             [](const Value& root) { return without_gil([&] { return digest(*root.node); }); });
  module.def("audit", [](const Value& root) {
    const Audit found = audit(root.document->file.graph);
    return std::tuple(values_at(root, found.instances), values_at(root, found.references),
                      ids_of(found.hashed), ids_of(found.used_as_data));
  });
  module.def("names_under", [](const Value& root) {
    nb::list names;
    for (const std::string& name : names_under(*root.node)) names.append(to_str(name));
    return names;
  });
  module.def("named_tensors", [](const Value& root) {
    nb::dict tensors;
    for (const auto& [path, node] : named_tensors(*root.node))
      tensors[to_str(path)] = root.at(node);
    return tensors;
  });
}

void read_into(const std::vector<std::tuple<Value, Shape, nb::object>>& requests) {
  std::vector<Transfer> transfers;
  for (const auto& [value, strides, destination] : requests) {
    const auto* tensor = value.node->as<Tensor>();
    if (!tensor || !tensor->storage || strides.size() != tensor->shape.size()) {
      throw nb::value_error("only a strided tensor can be read into memory of the same rank");
    }
    transfers.push_back(make_transfer(values_of(*tensor, strides), destination));
  }
  without_gil([&] {
    run_transfers(transfers, [&](std::size_t i) {
      const Value& value = std::get<Value>(requests[i]);
      return describe_place(value.root(), *value.node);
    });
  });
}

void bind_weights(nb::module_& module) {
  module.def("read_into", &read_into);
  module.def("alone", [](const Value& value) {
    Graph graph;
    graph.set_root(Copier(graph).copy(*value.node));
    return value.derive(std::move(graph));
  });
  module.def("plain_values", [](const Value& root, const nb::dict& values) {
    std::vector<NamedNode> named;
    for (const auto [name, value] : values)
      named.push_back({to_utf8(name), nb::cast<Value&>(value).node});
    const auto* dict = root.node->as<Dict>();
    return root.derive(plain_values(named, dict ? dict->attributes : nullptr));
  });
  module.def(
      "find_weights",
      [](const Value& root, const std::optional<std::string>& key) {
        return root.derive(find_weights(*root.node, key));
      },
      "root"_a, "key"_a.none());

  using Copy = std::tuple<nb::str, Value, std::optional<std::string>, std::size_t, bool>;
  module.def("check_assignments", [](const std::vector<Copy>& copies) {
    std::vector<Assignment> assignments;
    for (const auto& [name, saved, dtype, tie, verify] : copies) {
      assignments.push_back(
          {to_utf8(name), saved.node, dtype ? dtype_named(*dtype) : std::nullopt, tie, verify});
    }
    without_gil([&] { check_assignments(assignments); });
  });

  using Key = std::tuple<std::string, std::optional<Shape>, std::size_t>;
  module.def("match_weights", [](const std::vector<Key>& saved, const std::vector<Key>& wanted) {
    const auto convert = [](const std::vector<Key>& keys) {
      std::vector<WeightKey> converted;
      for (const auto& [name, shape, tie] : keys) converted.push_back({name, shape, tie});
      return converted;
    };
    return match_weights(convert(saved), convert(wanted));
  });
  nb::class_<WeightMatch>(module, "WeightMatch")
      .def_ro("names", &WeightMatch::names)
      .def_ro("missing", &WeightMatch::missing)
      .def_ro("unexpected", &WeightMatch::unexpected)
      .def_ro("misshapen", &WeightMatch::misshapen)
      .def_ro("report", &WeightMatch::report);
}

void bind_structure(nb::module_& module) {
  module.def("hollow_out", [](const Value& root) {
    Pairs& parts = root.node->as<Dict>()->pairs;
    Node*& holes = parts.at(1).second;
    if (!holes->is<Dict>()) throw nb::type_error("state_dict() must return a dict");
    holes = hollow_out(root.document->file.graph, *parts[0].second, *holes->as<Dict>());
    return root;
  });
  module.def("fill_holes", [](const Value& root, const Value& weights) {
    const Items* holes = sequence_of(*root.node->as<Dict>()->find("holes"));
    if (!holes || !weights.node->is<Dict>())
      throw CorruptError("it has no list of weights, or they are not a state dict");
    fill_holes(*holes, *weights.node->as<Dict>());
  });
  module.def("with_classes_by_name", [](const Value& root) {
    return root.derive(with_classes_by_name(root.document->file.graph));
  });
}

}  // namespace
}  // namespace tensorkeep::python

NB_MODULE(_core, module) {
  using namespace tensorkeep::python;
  // A daemon thread may still hold an open file when the interpreter exits.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("VERSION") = TENSORKEEP_VERSION;
  bind_value(module);
  bind_files(module);
  bind_inspection(module);
  bind_weights(module);
  bind_structure(module);
  bind_store(module);
  bind_dcp(module);
}
