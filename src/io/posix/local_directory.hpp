#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "io/sink.hpp"
#include "io/source.hpp"

namespace tensorkeep {

/// The files of one folder, on a disk or in object storage. Every member may be called from
/// several threads at once. A name that came from a file must pass is_inside_folder() first.
class Directory {
 public:
  Directory() = default;
  Directory(const Directory&) = delete;
  Directory& operator=(const Directory&) = delete;
  virtual ~Directory() = default;

  /// Where it is, for errors.
  virtual std::filesystem::path location() const = 0;
  /// In any order. A folder that does not exist has none.
  virtual std::vector<std::string> list() const = 0;
  virtual SourcePtr open(const std::string& name) const = 0;
  /// Makes the folder if need be. A file of that name is whole until the sink commits.
  virtual std::unique_ptr<Sink> create(const std::string& name) const = 0;
  /// Does nothing if there is no such file.
  virtual void remove(const std::string& name) const = 0;
};

using DirectoryPtr = std::shared_ptr<const Directory>;

DirectoryPtr local_directory(std::filesystem::path path);

/// The start of the name of a file that is still being written.
constexpr std::string_view kTemporaryPrefix = ".tensorkeep-";

/// Makes a folder and its parents, so that they survive a power loss.
void create_folders(const std::filesystem::path& path);

/// Makes what has been added to or removed from a folder survive a power loss.
void sync_folder(const std::filesystem::path& path);

void remove_file(const std::filesystem::path& path);

/// Removes what killed saves left long ago, on a file system that has no unnamed files.
void remove_stale_temporaries(const std::filesystem::path& folder);

}  // namespace tensorkeep
