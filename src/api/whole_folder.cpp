#include "api/whole_folder.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "api/files.hpp"
#include "base/depth_guard.hpp"
#include "folders/dcp.hpp"
#include "folders/file_list.hpp"
#include "folders/folder.hpp"
#include "folders/sharded.hpp"
#include "formats/lookalikes.hpp"
#include "io/source_storage.hpp"
#include "tensorkeep/context.hpp"
#include "tensorkeep/text.hpp"
#include "value/compact.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

using Kind = Directory::Status::Kind;

class FolderReader {
 public:
  Graph read(const DirectoryPtr& folder) {
    add_folder(folder, "");
    graph_.set_root(folder_value(graph_, std::move(files_), layout_));
    return std::move(graph_);
  }

 private:
  void add_folder(const DirectoryPtr& folder, const std::string& prefix) {
    const DepthGuard guard(depth_);
    std::vector<std::string> names = folder->list();
    std::ranges::sort(names);
    std::erase_if(names, [](const std::string& name) {
      return name.starts_with('.') && name != dcp::kCatalogName;
    });
    if (prefix.empty()) add_model(folder, names);
    for (const std::string& name : names) {
      const std::optional<Directory::Status> status = folder->status(name);
      if (status && status->kind == Kind::Folder) {
        add_folder(folder->subfolder(name), prefix + name + "/");
      } else {
        in_file(folder->location(name), [&] { add_file(folder->open(name), prefix + name); });
      }
    }
  }

  /// Takes its files out of `names`.
  void add_model(const DirectoryPtr& folder, std::vector<std::string>& names) {
    const std::optional<std::string> name = find_named_model_file(names);
    if (!name) return;
    std::erase(names, *name);
    layout_.model = *name;
    const File file = open(Address{folder, *name});
    if (name->ends_with(kIndexSuffix)) {
      layout_.model.resize(name->size() - kIndexSuffix.size());
      for (const std::string& shard : shards_in_index(*folder->open(*name)))
        std::erase(names, shard);
    }
    add_checkpoint(file, layout_.model);
  }

  void add_file(const SourcePtr& source, const std::string& path) {
    // A shard is found by its place in its file, and a program is more than its weights.
    const bool is_shard = dcp::is_shard_name(std::filesystem::path(path).filename());
    if (!is_shard && (names_checkpoint(path) || path.ends_with(".bin")) &&
        starts_as_checkpoint(head_of(*source))) {
      const File file = read_whole_file(source, {});
      const bool is_plain = file.format == Format::TorchZip || file.format == Format::TorchLegacy ||
                            file.format == Format::Safetensors;
      if (is_plain && (names_checkpoint(path) || !storages_of(file.root()).empty()))
        return add_checkpoint(file, path);
    }
    // As a tensor, it is not read whole, and a store keeps it once.
    constexpr std::uint64_t kLarge = std::uint64_t{256} << 10;
    const StoragePtr bytes = range_of(source, 0, source->size());
    files_.pairs.emplace_back(graph_.text(path), source->size() < kLarge
                                                     ? graph_.add(Bytes{read_verified(bytes)})
                                                     : graph_.add(dcp::bytes_tensor(bytes)));
  }

  void add_checkpoint(const File& file, const std::string& path) {
    layout_.checkpoints[path] = file.metadata;
    files_.pairs.emplace_back(graph_.text(path), Copier(graph_).copy(file.root()));
  }

  Graph graph_;
  Dict files_;
  FolderLayout layout_;
  int depth_ = 0;
};

void write_bytes(const Node& content, const Address& to) {
  const auto* tensor = content.as<Tensor>();
  const auto* bytes = content.as<Bytes>();
  if (!bytes && (!tensor || !is_plain(*tensor))) throw CorruptError("it is not a file's content");
  copy(storage_source(bytes ? own(bytes->data) : row_major(*tensor)),
       *to.folder->create(to.name, Directory::Creation::Replace));
}

}  // namespace

Graph read_whole_folder(const DirectoryPtr& folder) {
  if (const std::vector<ChangedFile> changed = find_changed_files(folder); !changed.empty())
    throw CorruptError(fmt::format("{}: {}", in_quotes(changed[0].path), changed[0].cause));
  return FolderReader().read(folder);
}

std::vector<std::string> write_whole_folder(Node& value, const FolderLayout& layout,
                                            const DirectoryPtr& folder, const Output& output) {
  std::vector<std::pair<std::string, Node*>> files;
  for (const auto& [key, content] : std::span(value.as<Dict>()->pairs).subspan(1)) {
    const auto* path = key->as<Text>();
    if (!path || !is_inside_folder(path->utf8))
      throw FormatError("one of its files has a path that leads out of the folder");
    files.emplace_back(path->utf8, content);
  }
  // Or two checkpoints would be mixed, and a kill would leave neither.
  if (!folder->list().empty()) {
    throw PathError("the step is a whole folder, and this one is not empty", folder->location(""),
                    std::errc::directory_not_empty);
  }
  std::ranges::stable_partition(files,
                                [&](const auto& file) { return file.first != layout.model; });
  std::vector<std::string> written;
  for (const auto& [path, content] : files) {
    const Address to = address_below(folder, path);
    to.folder->make();
    if (!layout.checkpoints.contains(path)) {
      with_context([&, &name = path] { return in_quotes(name); },
                   [&, node = content] { write_bytes(*node, to); });
      written.push_back(to.label());
      continue;
    }
    Graph graph;
    graph.set_root(Copier(graph).copy(*content));
    const Output how{.max_shard_size = path == layout.model ? output.max_shard_size : 0};
    std::ranges::move(write_output(graph, layout.checkpoints.at(path), to, how),
                      std::back_inserter(written));
  }
  if (value.as<Dict>()->find(kTrainerStateName)) write_file_list(folder);
  return written;
}

}  // namespace tensorkeep
