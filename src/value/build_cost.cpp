#include "value/build_cost.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "base/limits.hpp"
#include "tensorkeep/error.hpp"
#include "value/budget.hpp"
#include "value/numpy.hpp"
#include "value/pattern_cost.hpp"
#include "value/walk.hpp"

// A value that is built once costs what its file does, and is free. What is charged is each further
// use of a shared value by something that copies, hashes or checks it, and the few constructors
// whose work outgrows their arguments.
namespace tensorkeep {
namespace {

constexpr std::string_view kSharing = "rebuilding objects that share their contents";

/// Whether it makes a standard data type, which goes through all that it is given.
bool reads_all_its_input(const Name& callee) {
  constexpr auto kModules =
      std::to_array<std::string_view>({"_io", "builtins", "datetime", "decimal", "fractions",
                                       "functools", "numpy", "pathlib", "random", "re", "uuid"});
  const std::string_view package =
      std::string_view(callee.module).substr(0, callee.module.find('.'));
  // A bound method only refers to its object, and a slice to its ends.
  if (callee.is("builtins", "getattr") || callee.is("builtins", "slice")) return false;
  return std::ranges::count(kModules, package) > 0 || callee.module == "torch" ||
         callee.module == "torch._C" || callee.module == "torch.return_types" ||
         callee.module == "torch.torch_version" || callee.module == "torch.utils.hooks" ||
         callee.module == "torch._dynamo.decorators" || callee.is("collections", "Counter") ||
         callee.is("collections", "deque");
}

std::uint64_t entries_in(Node& node) {
  std::uint64_t entries = 0;
  for_each_edge(node, [&](const Node*) { ++entries; });
  return node.is<Dict>() ? entries / 2 : entries;
}

bool is_container(const Node& node) {
  return sequence_of(node) || node.is<Dict>() || node.is<Set>();
}

bool is_numpy_dtype(const Node& node) {
  return node.is<Object>() && is_numpy(node.as<Object>()->callee_name(), "dtype");
}

class BuildCost {
 public:
  explicit BuildCost(const Items& roots) : budget_(roots) {}

  void charge(Node& node) {
    if (const auto* dict = node.as<Dict>()) {
      for (const auto& pair : dict->pairs) charge_key(*pair.first);
      if (dict->attributes) use(*dict->attributes);
    } else if (const auto* set = node.as<Set>()) {
      for (Node* member : set->items) charge_key(*member);
    } else if (const auto* tensor = node.as<Tensor>()) {
      for (const auto& [name, part] : tensor->parts) charge_part(*part);
      if (tensor->attributes) charge_state(*tensor->attributes);
    } else if (const auto* object = node.as<Object>()) {
      for (const auto& pair : object->pairs) charge_key(*pair.first);
      charge_object(node, *object);
    }
  }

 private:
  /// The entries of a container or the bytes of a string, but not what those entries hold.
  void use(Node& node) {
    const std::uint64_t length = long_length(node);
    if ((length == 0 && !is_container(node)) || used_.insert(node)) return;
    budget_.spend(length + kEntryCost * entries_in(node), kSharing);
  }

  /// The node, and the members of whatever `descends` holds for. The budget ends any cycle.
  template <class Descends>
  void use_all(Node& root, const Descends& descends) {
    for (Items pending{&root}; !pending.empty();) {
      Node& node = *pending.back();
      pending.pop_back();
      if (node.is<BigInt>()) {
        // Dividing and multiplying are quadratic.
        const std::uint64_t length = long_length(node);
        budget_.spend(saturating_product(length, length) / 32, "arithmetic on its integers");
      }
      if (!descends(node) && is_container(node)) continue;
      use(node);
      if (!descends(node)) continue;
      if (!is_container(node)) budget_.spend(kEntryCost, kSharing);
      for_each_edge(node, [&](Node* member) { pending.push_back(member); });
    }
  }

  // Python hashes a tuple anew each time that it meets it.
  void charge_key(Node& key) {
    constexpr std::uint64_t kHashCost = 4;
    if (is_scalar(key)) return budget_.spend(kHashCost + long_length(key), "hashing its keys");
    pending_keys_.assign({&key});
    for (std::size_t visited = 0; !pending_keys_.empty(); ++visited) {
      if (visited + pending_keys_.size() > limits::kKeyNodes) {
        throw FormatError(fmt::format(
            "a dict key or set member holds more than {} values, which is past the limit",
            limits::kKeyNodes));
      }
      Node& node = *pending_keys_.back();
      pending_keys_.pop_back();
      budget_.spend(kHashCost + long_length(node), "hashing its keys");
      if (const auto* object = node.as<Object>()) pending_keys_.push_back(object->args);
      if (node.is<Tuple>() || node.is<Set>()) {
        for_each_edge(node, [&](Node* member) { pending_keys_.push_back(member); });
      }
    }
  }

  // Indices, offsets and scales are checked element by element.
  void charge_part(Node& part) {
    const auto* tensor = part.as<Tensor>();
    if (!tensor) return use_all(part, is_container);
    if (tensor->storage) budget_.spend(tensor->nbytes(), "checking its sparse or nested tensors");
  }

  // Attributes are copied into the instance. Slots come as a second dict, in a tuple.
  void charge_state(Node& state) {
    use(state);
    if (const auto* tuple = state.as<Tuple>(); tuple && tuple->items.size() == 2) {
      for (Node* member : tuple->items) {
        if (member->is<Dict>()) use(*member);
      }
    }
  }

  // An RNN's __setstate__ goes through these.
  void charge_rnn_state(const Dict& state) {
    for (const std::string_view name : {"_all_weights", "all_weights", "_flat_weights"}) {
      if (Node* value = state.find(name)) use_all(*value, is_container);
    }
  }

  void charge_array(const NumpyArray& array) {
    constexpr std::string_view kCause = "filling its NumPy arrays";
    const auto* elements = array.data->as<List>();
    if (!elements) return budget_.spend(long_length(*array.data) / kArrayDiscount, kCause);
    use(*array.data);
    const std::uint64_t record_size = numpy_record_size(*array.dtype);
    if (record_size == 0) return;
    budget_.spend(saturating_product(elements->items.size(), record_size) / kArrayDiscount, kCause);
    for (Node* record : elements->items) {
      use_all(*record, [](const Node& node) { return node.is<Tuple>(); });
    }
  }

  void charge_object(Node& node, const Object& object) {
    if (const std::optional<NumpyArray> array = numpy_array(node)) {
      use(*object.args);
      if (object.state) use(*object.state);
      return charge_array(*array);
    }
    const Name* callee = object.callee_name();
    if (callee && callee->is("re", "_compile") && !object.arguments().empty()) {
      budget_.spend(pattern_cost(*object.arguments().front()), "compiling its regular expressions");
    }
    if (callee && reads_all_its_input(*callee)) {
      // A structured dtype is as large as the tree of its fields.
      const bool is_dtype = is_numpy_dtype(node);
      const auto descends = [&](const Node& inner) {
        return is_container(inner) || (is_dtype && is_numpy_dtype(inner));
      };
      for (Node* input : {object.args, object.kwargs, object.state}) {
        if (input) use_all(*input, descends);
      }
      return;
    }
    use(*object.args);
    if (object.kwargs) use(*object.kwargs);
    if (!object.state) return;
    charge_state(*object.state);
    const Items* with_slots = sequence_of(*object.state);
    const Node* attributes =
        with_slots && !with_slots->empty() ? with_slots->front() : object.state;
    if (attributes->is<Dict>()) charge_rnn_state(*attributes->as<Dict>());
  }

  Budget budget_;
  NodeSet used_;
  Items pending_keys_;  ///< Reused for each key.
};

}  // namespace

void check_build_cost(const Items& roots, const Items& reached) {
  BuildCost cost(roots);
  for (Node* node : reached) cost.charge(*node);
}

}  // namespace tensorkeep
