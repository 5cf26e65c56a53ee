#include "io/posix/lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "io/posix/syscall.hpp"

namespace tensorkeep {

namespace fs = std::filesystem;

FileLock::FileLock(const fs::path& path, int flags)
    : file_(
          checked_call("cannot open", path,
                       [&] { return ::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666); })),
      owner_(::getpid()) {}

// Closing is not enough: a child that was forked meanwhile shares the lock, and would keep it.
FileLock::~FileLock() {
  if (file_ && owner_ == ::getpid()) ::flock(file_.get(), LOCK_UN);
}

FileLock FileLock::exclusive(const fs::path& path) {
  FileLock lock(path, O_RDWR | O_CREAT);
  checked_call("cannot lock", path, [&] { return ::flock(lock.file_.get(), LOCK_EX); });
  return lock;
}

std::optional<FileLock> FileLock::try_exclusive(const fs::path& path) {
  FileLock lock(path, O_RDWR);
  if (::flock(lock.file_.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK) platform::throw_errno("cannot lock", path);
  return std::nullopt;
}

FileLock FileLock::shared(const fs::path& path) {
  FileLock lock(path, O_RDONLY);
  while (::flock(lock.file_.get(), LOCK_SH) != 0 && errno == EINTR) InterruptScope::poll_now();
  return lock;
}

}  // namespace tensorkeep
