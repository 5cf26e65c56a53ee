#include "folders/folder.hpp"

#include <algorithm>

#include "folders/dcp.hpp"
#include "folders/sharded.hpp"
#include "formats/lookalikes.hpp"

namespace tensorkeep {

File read_file_in(const Directory& folder, const SourcePtr& source, bool verify) {
  return starts_as_json(head_of(*source)) ? read_sharded(*source, folder, verify)
                                          : read_whole_file(source, verify);
}

File read_folder(const Directory& folder, const std::vector<std::string>& names, bool verify) {
  if (std::ranges::any_of(names, dcp::is_own_file)) return dcp::read_merged(folder, verify);
  const std::optional<std::string> name = find_model_file(names);
  if (!name) {
    throw PathError("it is a folder, with no model, index of shards or store", folder.location(""),
                    std::errc::is_a_directory);
  }
  return read_file_in(folder, folder.open(*name), verify);
}

}  // namespace tensorkeep
