#pragma once

#include <cerrno>
#include <filesystem>
#include <span>

#include <fcntl.h>
#include <unistd.h>

#include "io/parallel.hpp"
#include "io/posix/platform.hpp"

namespace tensorkeep {

/// Makes a system call, again if a signal interrupts it, and throws if it fails.
template <class Call>
auto checked_call(const char* action, const std::filesystem::path& path, const Call& call) {
  for (;;) {
    const auto result = call();
    if (result >= 0) return result;
    if (errno != EINTR) platform::throw_errno(action, path);
    InterruptScope::poll_now();
  }
}

/// Pipes, and some file systems, have nothing to sync and say so.
inline void sync(const platform::Descriptor& file, const std::filesystem::path& path) {
#ifdef F_FULLFSYNC
  // On macOS, fsync() leaves the data in the drive's own cache. Not every file system has this.
  if (::fcntl(file.get(), F_FULLFSYNC) == 0) return;
#endif
  checked_call("cannot sync", path, [&] {
    return ::fsync(file.get()) == 0 || errno == EINVAL || errno == ENOSYS || errno == ENOTSUP ? 0
                                                                                              : -1;
  });
}

/// Writes all of `bytes` at the file's position.
inline void write_all(const platform::Descriptor& file, std::span<const std::byte> bytes,
                      const std::filesystem::path& path) {
  while (!bytes.empty()) {
    bytes = bytes.subspan(checked_call(
        "cannot write", path, [&] { return ::write(file.get(), bytes.data(), bytes.size()); }));
    // A signal that arrives after the first byte shows only as a short write.
    if (!bytes.empty()) InterruptScope::poll_now();
  }
}

inline void write_all_at(const platform::Descriptor& file, std::uint64_t offset,
                         std::span<const std::byte> bytes, const std::filesystem::path& path) {
  for (std::size_t done = 0; done < bytes.size();) {
    done += checked_call("cannot write", path, [&] {
      return ::pwrite(file.get(), bytes.data() + done, bytes.size() - done,
                      static_cast<off_t>(offset + done));
    });
  }
}

/// Reads the start of `out`, and returns how much that is: 0 at the end of the file.
inline std::size_t read_at(const platform::Descriptor& file, std::uint64_t offset,
                           std::span<std::byte> out, const std::filesystem::path& path) {
  return checked_call("cannot read", path, [&] {
    return ::pread(file.get(), out.data(), out.size(), static_cast<off_t>(offset));
  });
}

}  // namespace tensorkeep
