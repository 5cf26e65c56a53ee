#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <optional>
#include <random>

#include <fmt/format.h>

#include "io/posix/direct_file.hpp"
#include "io/posix/local_directory.hpp"
#include "io/posix/syscall.hpp"
#include "io/sink.hpp"

namespace tensorkeep {
namespace {

namespace fs = std::filesystem;
using platform::Descriptor;

class StreamSink final : public Sink {
 public:
  explicit StreamSink(fs::path path)
      : path_(std::move(path)), file_(checked_call("cannot open", path_, [&] {
          return ::open(path_.c_str(), O_WRONLY | O_TRUNC | O_CLOEXEC);
        })) {}

  bool can_seek() const override { return false; }
  void write(std::uint64_t /*offset*/, std::span<const std::byte> bytes) override {
    write_all(file_, bytes, path_);
  }
  void commit() override { sync(file_, path_); }

 private:
  fs::path path_;
  Descriptor file_;
};

/// A name that is removed on destruction, unless it was renamed away.
class TemporaryName {
 public:
  explicit TemporaryName(fs::path path) : path_(std::move(path)) {}
  TemporaryName(const TemporaryName&) = delete;
  TemporaryName& operator=(const TemporaryName&) = delete;
  ~TemporaryName() { ::unlink(path_.c_str()); }

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

class AtomicFileSink final : public Sink {
 public:
  /// `target` is `path` with its links resolved. Errors name `path`, which the user knows.
  AtomicFileSink(fs::path path, fs::path target, const std::optional<struct stat>& old)
      : path_(std::move(path)),
        target_(std::move(target)),
        file_(platform::create_unnamed(target_.parent_path())) {
    if (!file_) {
      const fs::path name = fresh_name();
      // Private until it has the old file's permissions.
      file_ = Descriptor(checked_call("cannot create a file in the folder of", path_, [&] {
        return ::open(name.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, old ? 0600 : 0666);
      }));
      temporary_.emplace(name);
    }
    if (old) inherit_permissions(*old);
  }

  bool can_seek() const override { return true; }

  void reserve(std::uint64_t size) override {
    if (size < DirectFile::kSmallestFile) return;
    if (!platform::preallocate(file_, size)) platform::throw_errno("cannot make room for", path_);
    direct_.emplace(file_, O_WRONLY);
  }

  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    constexpr std::size_t kAlignment = platform::kDirectAlignment;
    const bool aligned =
        (offset | reinterpret_cast<std::uintptr_t>(bytes.data())) % kAlignment == 0;
    std::size_t done = 0;
    if (direct_ && aligned) {
      done = direct_->write(offset, bytes.first(bytes.size() / kAlignment * kAlignment));
    }
    if (done == bytes.size()) return;
    while (done < bytes.size()) {
      done += checked_call("cannot write", path_, [&] {
        return ::pwrite(file_.get(), bytes.data() + done, bytes.size() - done,
                        static_cast<off_t>(offset + done));
      });
    }
    if (bytes.size() >= kChunkBytes / 8) platform::start_writeback(file_, offset, bytes.size());
  }

  void commit() override {
    sync(file_, path_);
    InterruptScope::poll_now();
    publish();
    sync_folder(target_.parent_path());
  }

 private:
  fs::path fresh_name() const {
    std::random_device random;
    return target_.parent_path() /
           fmt::format("{}{:08x}{:08x}.tmp", kTemporaryPrefix, random(), random());
  }

  void inherit_permissions(const struct stat& old) {
    mode_t mode = old.st_mode & 0777;
    // Only root may give a file away. If not even the group can be kept, the new group must not
    // gain what the old one was allowed.
    if (::fchown(file_.get(), old.st_uid, old.st_gid) != 0 &&
        ::fchown(file_.get(), static_cast<uid_t>(-1), old.st_gid) != 0) {
      mode &= ~mode_t{S_IRWXG} | (mode & S_IRWXO) << 3;
    }
    platform::copy_access_list(target_, file_);
    // File systems without modes refuse this, and then there is nothing to keep.
    ::fchmod(file_.get(), mode);
  }

  void publish() {
    if (!temporary_) {
      // A link cannot replace a file, but where there is none it needs no temporary name at all.
      if (platform::link_unnamed(file_, target_)) return;
      const fs::path name = fresh_name();
      if (!platform::link_unnamed(file_, name)) platform::throw_errno("cannot create", path_);
      temporary_.emplace(name);
    }
    checked_call("cannot replace", path_,
                 [&] { return ::rename(temporary_->path().c_str(), target_.c_str()); });
  }

  fs::path path_;
  fs::path target_;
  Descriptor file_;
  std::optional<TemporaryName> temporary_;
  std::optional<DirectFile> direct_;
};

}  // namespace

std::unique_ptr<Sink> open_sink(const fs::path& path) {
  std::optional<struct stat> old(std::in_place);
  if (::stat(path.c_str(), &*old) != 0) {
    if (errno != ENOENT || path.empty()) platform::throw_errno("cannot open", path);
    old.reset();
  }
  if (old && !S_ISREG(old->st_mode)) return std::make_unique<StreamSink>(path);

  // By hand, because the last link may point to a file that does not exist yet. stat() has
  // already refused a loop.
  fs::path target = fs::absolute(path);
  while (fs::is_symlink(target)) {
    if (platform::is_descriptor_link(target)) return std::make_unique<StreamSink>(path);
    target = target.parent_path() / fs::read_symlink(target);
  }
  // A rename would replace a file that its owner made read-only.
  if (old && ::faccessat(AT_FDCWD, target.c_str(), W_OK, AT_EACCESS) != 0) {
    platform::throw_errno("cannot write", path);
  }
  return std::make_unique<AtomicFileSink>(path, std::move(target), old);
}

void write_whole(Sink& sink, std::string_view bytes) {
  sink.reserve(bytes.size());
  sink.write(0, std::as_bytes(std::span(bytes)));
  sink.commit();
}

void write_whole_file(const fs::path& path, std::string_view bytes) {
  write_whole(*open_sink(path), bytes);
}

}  // namespace tensorkeep
