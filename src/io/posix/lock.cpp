#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "io/posix/files.hpp"
#include "io/posix/syscall.hpp"

namespace tensorkeep {
namespace {

namespace fs = std::filesystem;
using platform::Descriptor;

class FileLock final : public Lock {
 public:
  explicit FileLock(Descriptor file) : file_(std::move(file)) {}

  // Closing is not enough: a child that was forked meanwhile shares the lock, and would keep it.
  ~FileLock() override {
    if (owner_ == ::getpid()) ::flock(file_.get(), LOCK_UN);
  }

 private:
  Descriptor file_;
  pid_t owner_ = ::getpid();
};

/// A lock belongs to the open file, which a mapping keeps alive as well as a descriptor does.
class MappedLock final : public Lock {
 public:
  explicit MappedLock(platform::Mapping mapping) : mapping_(std::move(mapping)) {}

 private:
  platform::Mapping mapping_;
};

Descriptor open_for_lock(const fs::path& path, int flags) {
  return Descriptor(checked_call("cannot open", path, [&] {
    return ::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666);
  }));
}

// On a file system without locks it holds none, since nobody can hold the exclusive one either.
std::unique_ptr<Lock> lock_shared(const fs::path& path) {
  Descriptor file = open_for_lock(path, O_RDONLY);
  while (::flock(file.get(), LOCK_SH) != 0 && errno == EINTR) InterruptScope::poll_now();
  if (!platform::has_descriptors_to_spare()) {
    if (auto mapping = platform::Mapping::to_read(file.get(), 1))
      return std::make_unique<MappedLock>(std::move(mapping));
  }
  return std::make_unique<FileLock>(std::move(file));
}

}  // namespace

std::unique_ptr<Lock> lock_file(const fs::path& path, Directory::Locking locking) {
  if (locking == Directory::Locking::Shared) return lock_shared(path);
  const bool waits = locking == Directory::Locking::Exclusive;
  Descriptor file = open_for_lock(path, waits ? O_RDWR | O_CREAT : O_RDWR);
  if (waits) {
    checked_call("cannot lock", path, [&] { return ::flock(file.get(), LOCK_EX); });
  } else if (::flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) platform::throw_errno("cannot lock", path);
    return nullptr;
  }
  return std::make_unique<FileLock>(std::move(file));
}

}  // namespace tensorkeep
