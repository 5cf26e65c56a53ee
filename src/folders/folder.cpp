#include "folders/folder.hpp"

#include <algorithm>

#include "folders/dcp.hpp"
#include "folders/sharded.hpp"
#include "formats/lookalikes.hpp"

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

}  // namespace

File read_file_in(const Directory& folder, const SourcePtr& source, bool verify) {
  return starts_as_json(head_of(*source)) ? read_sharded(*source, folder, verify)
                                          : read_whole_file(source, verify);
}

File read_folder(const Directory& folder, const std::vector<std::string>& names, bool verify) {
  if (std::ranges::any_of(names, dcp::is_own_file)) return dcp::read_merged(folder, verify);
  const std::optional<std::string> name = find_model_file(names);
  const SourcePtr source = name ? folder.open(*name) : open_mlflow_file(folder, names);
  if (!source) {
    throw PathError("it is a folder, with no model, index of shards or store", folder.location(""),
                    std::errc::is_a_directory);
  }
  return read_file_in(folder, source, verify);
}

}  // namespace tensorkeep
