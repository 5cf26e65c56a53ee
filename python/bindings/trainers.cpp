#include "api/whole_folder.hpp"
#include "bindings.hpp"
#include "folders/file_list.hpp"
#include "formats/torch/loadable.hpp"
#include "formats/torch/pickle.hpp"
#include "value.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

// The core's part of the plugins for trainers.
namespace tensorkeep::python {
namespace {

Value as_folder_value(const Value& files, std::map<std::string, Metadata> checkpoints,
                      std::string model) {
  Graph graph;
  const Dict& copy = *Copier(graph).copy(*files.node)->as<Dict>();
  graph.set_root(folder_value(graph, copy, {std::move(checkpoints), std::move(model)}));
  return files.derive(std::move(graph));
}

void write_folder(const Value& files, const Address& address) {
  without_gil([&] {
    const std::optional<FolderLayout> layout = folder_layout_of(*files.node);
    if (!layout) throw FormatError("it is not a Trainer's checkpoint");
    write_whole_folder(*files.node, *layout, address.as_folder(), {});
  });
}

Value as_loaded(const Value& root) {
  return Value::root_of({without_gil([&] {
    Graph copy;
    Node& value = checked_copy(root.document->file.graph, copy);
    TorchPickle pickle = write_torch_pickle(value, without_arrays(compact(value)));
    const SourcePtr source = storage_source(pickle.content);
    Cursor input(*source);
    const auto open = [&](const std::string& key, auto /*size*/, auto /*count*/) {
      return pickle.storages.at(std::stoull(key));
    };
    File file;
    file.graph.set_root(read_torch_pickle(input, file.graph, {.open_storage = open}));
    return file;
  })});
}

Value with_entries(const Value& dict, const Value& entries) {
  File file;
  Copier copier(file.graph);
  Node* root = copier.copy(*dict.node);
  if (!root->is<Dict>()) throw FormatError("it is not a dict");
  const Dict& others = *copier.copy(*entries.node)->as<Dict>();
  for (auto& [key, value] : root->as<Dict>()->pairs) {
    if (Node* other = key->is<Text>() ? others.find(key->as<Text>()->utf8) : nullptr) value = other;
  }
  file.graph.set_root(root);
  return Value::root_of({std::move(file)});
}

}  // namespace

void bind_trainers(nb::module_& module) {
  module.def("folder_value", &as_folder_value, "files"_a, "checkpoints"_a, "model"_a,
             "src/model/folder_value.hpp documents it.");
  module.def("write_folder", &write_folder, "files"_a, "folder"_a,
             "Write the files of a value that src/model/folder_value.hpp describes.");
  module.attr("FILE_LIST_NAME") = kFileListName;
  module.def(
      "write_file_list",
      [](const Address& folder) { without_gil([&] { write_file_list(folder.as_folder()); }); },
      "folder"_a, "src/folders/file_list.hpp documents it.");
  module.def(
      "sync_folder",
      [](const Address& folder) { without_gil([&] { folder.as_folder()->sync(); }); }, "folder"_a);
  module.def("as_loaded", &as_loaded, "root"_a,
             "The graph that a saved value would parse to. No tensor is read or copied.");
  module.def("with_entries", &with_entries, "dict"_a, "entries"_a,
             "A copy of a dict, with the values of `entries` for the keys that both have.");
}

}  // namespace tensorkeep::python
