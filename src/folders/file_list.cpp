#include "folders/file_list.hpp"

#include <fmt/format.h>

#include "base/depth_guard.hpp"
#include "base/json.hpp"
#include "base/limits.hpp"
#include "folders/folder.hpp"
#include "io/checksum.hpp"
#include "tensorkeep/error.hpp"

namespace tensorkeep {
namespace {

using Json = nlohmann::json;
using Kind = Directory::Status::Kind;

/// Of a checkpoint, just its ends count. They hold its own checksums, which cover the rest.
std::uint32_t checksum_of(const Directory& folder, const std::string& name) {
  constexpr std::uint64_t kEndBytes = std::uint64_t{64} << 10;
  const SourcePtr source = folder.open(name);
  const std::uint64_t size = source->size();
  std::uint32_t crc = 0;
  for (std::uint64_t offset = 0; offset < size; offset += kEndBytes) {
    if (offset > 0 && names_checkpoint(name)) offset = std::max(offset, size - kEndBytes);
    const std::string block = source->read_string(offset, std::min(kEndBytes, size - offset));
    crc = crc32(std::as_bytes(std::span(block)), crc);
  }
  return crc;
}

void add_files(const Directory& folder, const std::string& prefix, Json& files, int& depth) {
  const DepthGuard guard(depth);
  for (const std::string& name : folder.list()) {
    const std::optional<Directory::Status> status = folder.status(name);
    if (name.starts_with('.') || !status) continue;
    if (status->kind == Kind::Folder)
      add_files(*folder.subfolder(name), prefix + name + "/", files, depth);
    if (status->kind == Kind::File) files[prefix + name] = checksum_of(folder, name);
  }
}

Json read_file_list(const Source& source) {
  const bool fits = source.size() <= limits::kHeaderBytes;
  Json files = Json::parse(source.read_string(0, fits ? source.size() : 0), nullptr, false);
  if (!files.is_object()) throw CorruptError("its list of files is malformed");
  return files;
}

}  // namespace

void write_file_list(const DirectoryPtr& folder) {
  Json files = Json::object();
  int depth = 0;
  add_files(*folder, "", files, depth);
  write_whole(*folder->create(kFileListName, Directory::Creation::Replace), dump_json(files, 1));
}

std::vector<ChangedFile> find_changed_files(const DirectoryPtr& folder) {
  if (!folder->status(kFileListName)) return {};
  const Json files = read_file_list(*folder->open(kFileListName));
  const auto cause = [](std::string_view what) {
    return fmt::format("it {} since it was saved. If that is on purpose, delete {}", what,
                       kFileListName);
  };
  std::vector<ChangedFile> changed;
  for (const auto& [path, entry] : files.items()) {
    if (!is_inside_folder(path)) throw CorruptError("its list of files leads out of the folder");
    const Address file = address_below(folder, path);
    const std::optional<Directory::Status> status = file.folder->status(file.name);
    if (!status || status->kind != Kind::File) {
      changed.push_back({path, cause("has been removed")});
    } else if (entry != checksum_of(*file.folder, file.name)) {
      changed.push_back({path, cause("has changed")});
    }
  }
  return changed;
}

}  // namespace tensorkeep
