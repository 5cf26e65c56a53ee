#pragma once

#include <filesystem>
#include <optional>

#include "io/posix/platform.hpp"

namespace tensorkeep {

/// An advisory lock on a file, between threads and processes alike. It ends with its process.
class FileLock {
 public:
  /// Waits for sole use of the file, which is made if need be.
  static FileLock exclusive(const std::filesystem::path& path);

  /// Sole use of an existing file, unless anyone else is using it.
  static std::optional<FileLock> try_exclusive(const std::filesystem::path& path);

  /// Use beside others. On a file system without locks it holds none, since nobody can hold the
  /// exclusive one there either.
  static FileLock shared(const std::filesystem::path& path);

  FileLock(FileLock&&) noexcept = default;
  FileLock& operator=(FileLock&&) = delete;
  ~FileLock();

 private:
  FileLock(const std::filesystem::path& path, int flags);

  platform::Descriptor file_;
  int owner_;
};

}  // namespace tensorkeep
