#pragma once

#include <filesystem>
#include <memory>

#include "io/posix/platform.hpp"
#include "tensorkeep/io.hpp"

// The files behind local_directory().
namespace tensorkeep {

/// A file, which stays readable if it is replaced or deleted. A pipe or device is spooled.
SourcePtr open_source(const std::filesystem::path& path);

/// A regular file that is open already, whose position is neither used nor changed. The result has
/// a descriptor of its own. Errors call the file `name`.
SourcePtr open_descriptor(int descriptor, const std::filesystem::path& name);

/// A Sink for `path`, through any symbolic links.
///
/// A regular file is replaced atomically: until commit() the old one is whole, and when commit()
/// returns the new one is on disk, with the old one's permissions. Where nothing can be renamed
/// onto it, commit() copies the finished file over it instead. A pipe or device is streamed to.
std::unique_ptr<Sink> open_sink(const std::filesystem::path& path,
                                Directory::Creation creation = Directory::Creation::Replace);

/// A file with no name in the system's folder for temporary files.
platform::Descriptor create_scratch_file();

/// Makes what has been added to or removed from a folder survive a power loss.
void sync_folder(const std::filesystem::path& path);

/// The start of the name of a file that is still being written.
constexpr std::string_view kTemporaryPrefix = ".tensorkeep-";

}  // namespace tensorkeep
