#pragma once

#include <string>
#include <vector>

#include "tensorkeep/io.hpp"

// A hidden file in a Trainer's folder that lists the others, so that it shows when one is lost or
// when one without checksums of its own is damaged. docs/formats/trainer-folder.md specifies it.
namespace tensorkeep {

constexpr const char* kTrainerStateName = "trainer_state.json";
constexpr const char* kFileListName = ".tensorkeep-files.json";

/// Lists the files that are in the folder and below it now, but for hidden ones.
void write_file_list(const DirectoryPtr& folder);

struct ChangedFile {
  std::string path;
  std::string cause;
};

/// The listed files that are not as they were. A folder without a list has none. Throws
/// CorruptError if the list is malformed.
std::vector<ChangedFile> find_changed_files(const DirectoryPtr& folder);

}  // namespace tensorkeep
