
#include "base/limits.hpp"
#include "base/scratch.hpp"
#include "formats/pickle/reader.hpp"
#include "formats/torch/pickle.hpp"
#include "formats/torch/types.hpp"
#include "tensorkeep/text.hpp"
#include "value/numpy.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

[[noreturn]] void malformed_id() {
  throw CorruptError("the pickle is damaged: it refers to a storage in a malformed way");
}

template <class T>
const T& field(const Node& tuple, std::size_t index) {
  const Items* items = sequence_of(tuple);
  if (!items || index >= items->size() || !(*items)[index]->is<T>()) malformed_id();
  return *(*items)[index]->as<T>();
}

class StorageIds {
 public:
  StorageIds(Graph& graph, const StorageOpener& open_storage)
      : graph_(graph), open_storage_(open_storage) {}

  // ("storage", class, key, device, count[, view]), or a legacy file's ("module", class, ...).
  Node* load(const Node& id) {
    const std::string& kind = field<Text>(id, 0).utf8;
    const Name& type = field<Name>(id, 1);
    const Items& fields = *sequence_of(id);
    if (kind == "module") return fields[1];
    if (kind != "storage") malformed_id();

    const auto dtype = dtype_of_storage(type);
    if (!dtype)
      throw FormatError("it has a storage of the unknown type " + in_quotes(type.dotted()));
    const std::string& device = field<Text>(id, 3).utf8;
    const std::int64_t count = field<std::int64_t>(id, 4);
    if (count < 0 || count > INT64_MAX / info(*dtype).size ||
        device.size() > limits::kDeviceBytes) {
      malformed_id();
    }
    const std::string key = storage_key(*fields[2]);
    StoragePtr& storage = storages_[key];
    if (!storage) storage = open_storage_(key, count * info(*dtype).size, count);

    Tensor raw = raw_storage(storage, *dtype, device);
    if (fields.size() > 5 && !fields[5]->is<None>()) {
      raw.offset = field<std::int64_t>(*fields[5], 1);
      raw.shape = {field<std::int64_t>(*fields[5], 2)};
      check_bounds(raw);
    }
    return graph_.add(std::move(raw));
  }

 private:
  Graph& graph_;
  const StorageOpener& open_storage_;
  ScratchMap<std::string, StoragePtr> storages_;
};

// It writes an array's bytes between two instructions, where they would look like damage.
void refuse_joblib(const Name* callee) {
  if (!callee || !callee->module.ends_with("joblib.numpy_pickle")) return;
  throw FormatError("it is a joblib file, which tensorkeep does not read",
                    "If you trust it, open it with joblib.load");
}

/// An array is alone in its storage, so those that share their data get copies. Nor is text data.
void fill_shared_data(const Items& arrays, LongStrings& long_strings) {
  if (long_strings.held().empty()) return;
  NodeSet seen;
  NodeSet used;
  for (const Node* node : arrays) {
    const std::optional<NumpyArray> array = seen.insert(*node) ? numpy_array(*node) : std::nullopt;
    if (array && (!used.insert(*array->data) || array->data->is<Text>()))
      long_strings.fill(*array->data);
  }
}

}  // namespace

std::string storage_key(const Node& key) {
  if (const auto* number = key.as<std::int64_t>()) return std::to_string(*number);
  const auto* text = key.as<Text>();
  if (!text || text->utf8.size() > limits::kNameBytes) malformed_id();
  return text->utf8;
}

Node* read_torch_pickle(Cursor& input, Graph& graph, const TorchPickleHooks& torch_hooks) {
  StorageIds ids(graph, torch_hooks.open_storage);
  LongStrings long_strings(torch_hooks.file);
  PickleHooks hooks{.budget = torch_hooks.budget, .long_strings = &long_strings};
  if (torch_hooks.open_storage) {
    hooks.persistent_load = [&](const Node& id) {
      const auto* number = id.as<std::int64_t>();
      return number && torch_hooks.whole_tensor ? graph.add(torch_hooks.whole_tensor(*number))
                                                : ids.load(id);
    };
  }
  Items arrays;
  hooks.simplify = [&](Node& node) {
    const Name* callee = node.as<Object>()->callee_name();
    refuse_joblib(callee);
    if (is_numpy(callee, "_reconstruct") || is_numpy(callee, "_frombuffer"))
      arrays.push_back(&node);
    simplify_tensor(node, graph);
    if (torch_hooks.on_object && node.is<Object>()) torch_hooks.on_object(node);
  };
  hooks.set_tensor_state = set_old_parameter_state;
  Budget own_budget(input.remaining());
  Node* root = read_pickle(input, graph, hooks);
  fill_shared_data(arrays, long_strings);
  arrays_to_tensors(arrays, *root, long_strings.held(),
                    torch_hooks.budget ? *torch_hooks.budget : own_budget);
  long_strings.fill_under(*root);
  return root;
}

}  // namespace tensorkeep
