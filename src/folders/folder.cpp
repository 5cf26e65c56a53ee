#include "folders/folder.hpp"

#include <algorithm>
#include <array>

#include "folders/archive.hpp"
#include "folders/dcp.hpp"
#include "folders/sharded.hpp"
#include "formats/lookalikes.hpp"
#include "formats/torch/files.hpp"

namespace tensorkeep {
namespace {

/// Where mlflow.pytorch and our own flavor keep a state dict or a model, or null.
SourcePtr open_mlflow_file(const Directory& folder, const std::vector<std::string>& names) {
  if (std::ranges::count(names, "state_dict.pth") > 0) return folder.open("state_dict.pth");
  if (std::ranges::count(names, "MLmodel") == 0) return nullptr;
  const DirectoryPtr data = folder.subfolder("data");
  for (const char* name : {"model.pth", "model.pt2"}) {
    if (data->status(name)) return data->open(name);
  }
  return nullptr;
}

File read_file_or_index(const Directory& folder, const SourcePtr& source,
                        const ReadOptions& options) {
  return starts_as_json(head_of(*source)) ? read_sharded(*source, folder, options)
                                          : read_whole_file(source, options);
}

}  // namespace

File read_file_in(const Directory& folder, const SourcePtr& source, const ReadOptions& options) {
  if (std::optional<File> archive = read_archive(source, options)) return std::move(*archive);
  return read_file_or_index(folder, source, options);
}

std::optional<File> read_folder(const Directory& folder, const std::vector<std::string>& names,
                                const ReadOptions& options) {
  if (std::ranges::any_of(names, dcp::is_own_file)) return dcp::read_merged(folder, options.verify);
  const std::optional<std::string> name = find_model_file(names);
  if (const SourcePtr source = name ? folder.open(*name) : open_mlflow_file(folder, names))
    return read_file_or_index(folder, source, options);
  if (is_unzipped(names)) return read_unzipped(folder, options);
  return std::nullopt;
}

bool names_checkpoint(std::string_view name) {
  constexpr auto kSuffixes =
      std::to_array<std::string_view>({".ckpt", ".pt", ".pt2", ".pth", ".pth.tar", ".safetensors"});
  return std::ranges::any_of(kSuffixes, [&](auto suffix) { return name.ends_with(suffix); });
}

bool is_unzipped(const std::vector<std::string>& names) {
  return std::ranges::count(names, "data.pkl") > 0 &&
         (std::ranges::count(names, "version") > 0 || std::ranges::count(names, ".data") > 0);
}

Address address_below(DirectoryPtr folder, const std::filesystem::path& path) {
  for (const std::filesystem::path& name : path.parent_path()) folder = folder->subfolder(name);
  return {std::move(folder), path.filename()};
}

}  // namespace tensorkeep
