#include "build.hpp"

#include "base/depth_guard.hpp"
#include "model/checkpoint.hpp"
#include "tensorkeep/text.hpp"
#include "value/numpy.hpp"
#include "value/walk.hpp"

namespace tensorkeep::python {
namespace {

class Builder {
 public:
  Builder(const Value& root, const std::vector<StorageUse>& uses, const nb::list& buffers,
          const BuiltArrays& arrays, nb::handle hooks)
      : root_(root),
        hooks_(hooks),
        built_(root.document->file.graph.size()),
        buffers_(uses.empty() ? 0 : built_.size()) {
    for (const auto& [node, array] : arrays) built_[node->id()] = array;
    for (std::size_t i = 0; i < uses.size(); ++i) {
      for (const Node* node : uses[i].tensors) buffers_[node->id()] = nb::object(buffers[i]);
      const Node& first = *uses[i].tensors.front();
      if (!is_whole_buffer(uses[i])) continue;
      whole_buffers_.insert(first);
      if (is_bare(*first.as<Tensor>())) built_[first.id()] = buffers[i];
    }
  }

  nb::object build(Node& node) {
    if (const auto* number = node.as<double>()) return nb::float_(*number);
    nb::object& built = built_[node.id()];
    if (built.is_valid()) return built;
    built = scalar_to_python(node);
    if (built.is_valid()) return built;
    const DepthGuard guard(depth_);
    try {
      node.visit([&](const auto& content) { make(node, content); });
    } catch (nb::python_error& error) {
      if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError) ||
          error.matches(error_class("Error"))) {
        throw;
      }
      hooks_.attr("fail")(root_.at(&node), error.value());
      throw;
    }
    return built;
  }

 private:
  // A value that is made from its contents may be among them, and so exist by the time they do.
  bool is_built(const Node& node) const { return built_[node.id()].is_valid(); }
  nb::object keep(const Node& node, nb::object value) {
    return built_[node.id()] = std::move(value);
  }

  nb::list build_all(const Items& items) {
    nb::list result;
    for (Node* item : items) result.append(build(*item));
    return result;
  }
  nb::object build_optional(Node* node) { return node ? build(*node) : nb::none(); }

  template <class Scalar>
  void make(Node& /*node*/, const Scalar& /*content*/) {}

  void make(Node& node, const Name& /*name*/) { keep(node, hooks_.attr("reference")(node.id())); }

  void make(Node& node, const List& list) {
    const nb::list result;
    keep(node, result);
    for (Node* item : list.items) {
      if (PyList_Append(result.ptr(), build(*item).ptr()) != 0) throw nb::python_error();
    }
  }

  void make(Node& node, const Tuple& tuple) {
    const nb::list items = build_all(tuple.items);
    if (!is_built(node)) keep(node, checked(PyList_AsTuple(items.ptr())));
  }

  void make(Node& node, const Set& set) {
    const nb::list items = build_all(set.items);
    if (is_built(node)) return;
    keep(node, checked(set.frozen ? PyFrozenSet_New(items.ptr()) : PySet_New(items.ptr())));
  }

  void make(Node& node, const Dict& dict) {
    const nb::object result = keep(node, dict.ordered ? ordered_dict_() : nb::dict());
    for (const auto& [key, value] : dict.pairs) {
      const nb::object built_key = build(*key);
      result[built_key] = build(*value);
    }
    if (dict.attributes) set_attributes(result, *dict.attributes->as<Dict>());
    if (const std::optional<CheckpointContent> content = read_checkpoint(node)) {
      keep(node, hooks_.attr("checkpoint")(build_checkpoint(*content)));
    }
  }

  nb::dict build_dict(const Pairs& pairs) {
    const nb::dict result;
    for (const auto& [key, value] : pairs) result[build(*key)] = build(*value);
    return result;
  }

  SavedCheckpoint build_checkpoint(const CheckpointContent& content) {
    const auto text = [&](Node* name) {
      return name ? std::optional(to_str(name->as<Text>()->utf8)) : std::nullopt;
    };
    SavedCheckpoint saved{
        .fields = build_dict(content.fields),
        .hyperparameters = content.hyperparameters
                               ? std::optional(build_dict(*content.hyperparameters))
                               : std::nullopt,
        .hyperparameters_type = text(content.hyperparameters_type),
        .module_type = text(content.module_type),
        .random_states = build_optional(content.random_states),
        .notes = build_optional(content.notes),
        .state_nodes = {},
        .random_states_node = std::nullopt};
    const Dict fields{content.fields};
    for (const std::string_view key : kCheckpointStates) {
      if (Node* state = fields.find(key)) saved.state_nodes.emplace(key, root_.at(state));
    }
    if (Node* states = fields.find(kOtherStatesKey))
      saved.state_nodes.emplace(kOtherStatesKey, root_.at(states));
    if (content.random_states) saved.random_states_node = root_.at(content.random_states);
    return saved;
  }

  void set_attributes(const nb::object& ordered_dict, const Dict& attributes) {
    const nb::object own = ordered_dict.attr("__dict__");
    for (const auto& [key, value] : attributes.pairs) {
      const nb::object name = build(*key);
      check_ordered_dict_attribute(name);
      own[name] = build(*value);
    }
  }

  void make(Node& node, const Tensor& tensor) {
    if (whole_buffers_.contains(node) && tensor.is_parameter && !tensor.type &&
        !tensor.attributes && !tensor.conjugated && !tensor.negated) {
      if (!make_parameter_.is_valid()) make_parameter_ = hooks_.attr("parameter_maker")();
      keep(node, make_parameter_(buffers_[node.id()], tensor.requires_grad));
      return;
    }
    const nb::dict parts;
    for (const auto& [name, part] : tensor.parts) parts[name.c_str()] = build(*part);
    if (is_built(node)) return;
    const nb::object buffer = tensor.storage ? buffers_[node.id()] : nb::none();
    const nb::object result = keep(node, hooks_.attr("tensor")(root_.at(&node), buffer, parts));
    if (tensor.attributes) set_state_(node.id(), result, build(*tensor.attributes));
  }

  // An array keeps the bytes that it is made from as its memory, so it cannot share them.
  // tensorkeep 0.1.0 stored the bytes of equal arrays once.
  void make(Node& node, const Object& object) {
    const std::optional<NumpyArray> array = numpy_array(node);
    if (!array || !array->data->is<Bytes>()) return make_object(node, object);
    nb::object shared = std::move(built_[array->data->id()]);
    make_object(node, object);
    built_[array->data->id()] = std::move(shared);
  }

  void make_object(Node& node, const Object& object) {
    const nb::object callee = object.callee_name() ? nb::none() : build(*object.callee);
    const nb::list args = build_all(object.arguments());
    const nb::object kwargs = build_optional(object.kwargs);
    const bool state_first = nb::cast<bool>(takes_state_(node.id()));
    const nb::object early_state = build_optional(state_first ? object.state : nullptr);
    if (is_built(node)) return;
    const nb::object result = keep(node, create_(node.id(), callee, args, kwargs, early_state));

    if (!object.items.empty() || !object.pairs.empty()) {
      const nb::list items = build_all(object.items);
      nb::list pairs;
      for (const auto& [key, value] : object.pairs) pairs.append(build_all({key, value}));
      hooks_.attr("add")(node.id(), result, items, pairs);
    }
    if (object.state && !state_first) {
      const nb::object setter = build_optional(object.state_setter);
      set_state_(node.id(), result, build(*object.state), setter);
    }
  }

  const Value& root_;
  nb::handle hooks_;
  // Those that every module needs.
  nb::object takes_state_ = hooks_.attr("takes_state");
  nb::object create_ = hooks_.attr("create");
  nb::object set_state_ = hooks_.attr("set_state");
  std::vector<nb::object> built_;    ///< By node id.
  std::vector<nb::object> buffers_;  ///< By node id: the tensor that holds the node's storage.
  NodeSet whole_buffers_;            ///< The tensors that are just their buffer.
  nb::object make_parameter_;
  nb::object ordered_dict_ = ordered_dict_class();
  int depth_ = 0;
};

}  // namespace

nb::object build_python(const Value& root, const std::vector<StorageUse>& uses,
                        const nb::list& buffers, const BuiltArrays& arrays, nb::handle hooks) {
  return Builder(root, uses, buffers, arrays, hooks).build(*root.node);
}

}  // namespace tensorkeep::python
