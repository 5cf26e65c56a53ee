#include "model/folder_value.hpp"

namespace tensorkeep {
namespace {

/// The key under which the dict has its layout.
constexpr std::string_view kFolderKey = ".tensorkeep-folder";

template <class Kind>
const Kind& required(const Node* node) {
  if (!node || !node->is<Kind>()) throw CorruptError("its list of a folder's files is malformed");
  return *node->as<Kind>();
}

}  // namespace

Node* folder_value(Graph& graph, Dict files, const FolderLayout& layout) {
  Dict checkpoints;
  for (const auto& [name, metadata] : layout.checkpoints) {
    Dict fields;
    for (const auto& [key, text] : metadata)
      fields.pairs.emplace_back(graph.text(key), graph.text(text));
    checkpoints.pairs.emplace_back(graph.text(name), graph.add(std::move(fields)));
  }
  Dict description;
  description.pairs = {{graph.text("checkpoints"), graph.add(std::move(checkpoints))},
                       {graph.text("model"), graph.text(layout.model)}};
  files.pairs.emplace(files.pairs.begin(), graph.text(kFolderKey),
                      graph.add(std::move(description)));
  return graph.add(std::move(files));
}

std::optional<FolderLayout> folder_layout_of(const Node& value) {
  // It is the first key, so a large state dict is not searched.
  const auto* files = value.as<Dict>();
  const Text* first =
      files && !files->pairs.empty() ? files->pairs.front().first->as<Text>() : nullptr;
  if (!first || first->utf8 != kFolderKey) return std::nullopt;
  const auto& description = required<Dict>(files->pairs.front().second);
  FolderLayout layout{.model = required<Text>(description.find("model")).utf8};
  for (const auto& [name, fields] : required<Dict>(description.find("checkpoints")).pairs) {
    Metadata& metadata = layout.checkpoints[required<Text>(name).utf8];
    for (const auto& [key, text] : required<Dict>(fields).pairs)
      metadata[required<Text>(key).utf8] = required<Text>(text).utf8;
  }
  return layout;
}

}  // namespace tensorkeep
