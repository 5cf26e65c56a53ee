#include "bindings.hpp"
#include "value.hpp"
#include "value/walk.hpp"

// Python 2 had one type for text and bytes. torch.load's `encoding` says which a file means.
namespace tensorkeep::python {
namespace {

/// The strings that are no choice of the caller's: the names of attributes, and what NumPy and
/// datetime pack their data in.
NodeSet fixed_strings(const Items& nodes) {
  NodeSet fixed;
  const auto fix_keys = [&](const Node* state) {
    if (!state || !state->is<Dict>()) return;
    for (const auto& [key, value] : state->as<Dict>()->pairs) fixed.insert(*key);
  };
  for (const Node* node : nodes) {
    if (const auto* dict = node->as<Dict>()) fix_keys(dict->attributes);
    const auto* object = node->as<Object>();
    if (!object) continue;
    fix_keys(object->state);
    const Name* name = object->callee_name();
    if (!name || !(name->module.starts_with("numpy") || name->module == "datetime")) continue;
    for (const Node* argument : object->arguments()) fixed.insert(*argument);
    if (const Items* state = object->state ? sequence_of(*object->state) : nullptr) {
      for (const Node* field : *state) fixed.insert(*field);
    }
  }
  return fixed;
}

void decode_python2(const Value& root, const std::string& encoding, const std::string& errors) {
  const Items nodes = reachable({root.node});
  const NodeSet fixed = fixed_strings(nodes);
  for (Node* node : nodes) {
    const auto* text = node->as<Text>();
    if (!text || !text->python2 || fixed.contains(*node)) continue;
    if (encoding == "bytes") {
      node->set(Bytes{text->utf8});
    } else {
      node->set(Text{to_utf8(checked(PyUnicode_Decode(text->utf8.data(), std::ssize(text->utf8),
                                                      encoding.c_str(), errors.c_str())))});
    }
  }
}

}  // namespace

void bind_python2(nb::module_& module) {
  module.def("decode_python2", &decode_python2, "root"_a, "encoding"_a, "errors"_a,
             "Decode Python 2's strings in place, as pickle would with these arguments.");
}

}  // namespace tensorkeep::python
