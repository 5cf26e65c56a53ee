#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>
#include <random>
#include <utility>

#include <fmt/format.h>

#include "io/posix/direct_writer.hpp"
#include "io/posix/files.hpp"
#include "io/posix/overwriting.hpp"
#include "io/posix/syscall.hpp"

namespace tensorkeep {
namespace {

namespace fs = std::filesystem;
using platform::Descriptor;
using Creation = Directory::Creation;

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

/// Whether errno says that the place does not allow a call, rather than that the call went wrong.
/// A bind-mounted file gives EBUSY, and mounts of buckets give any of the others.
bool is_not_allowed() {
  constexpr std::array kCodes{EACCES, EBUSY, EINVAL, ENOSYS, ENOTSUP, EPERM, EROFS, ESPIPE, EXDEV};
  return std::ranges::count(kCodes, errno) > 0;
}

/// Writes a whole new file, and only then puts it in the target's place, in the best way there is.
class ReplacingSink final : public Sink {
 public:
  /// `target` is `path` with its links resolved. Errors name `path`, which the user knows.
  ReplacingSink(fs::path path, fs::path target, const std::optional<struct stat>& old,
                Creation creation)
      : path_(std::move(path)),
        target_(std::move(target)),
        old_(old),
        creation_(creation),
        file_(platform::create_unnamed(target_.parent_path())) {
    if (!file_) create_named();
    if (file_) {
      inherit_permissions(file_);
    } else {
      file_ = create_scratch_file();
      is_beside_target_ = false;
    }
  }

  bool can_seek() const override { return true; }

  void reserve(std::uint64_t size) override {
    if (size < DirectWriter::kSmallestFile) return;
    if (!platform::preallocate(file_, size)) platform::throw_errno("cannot make room for", path_);
    direct_.emplace(file_);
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
    write_all_at(file_, offset + done, bytes.subspan(done), path_);
    if (bytes.size() >= kChunkBytes / 8) platform::start_writeback(file_, offset, bytes.size());
  }

  void commit() override {
    if (is_beside_target_) sync(file_, path_);
    InterruptScope::poll_now();
    const bool is_published =
        !is_awaited() && (is_beside_target_ ? publish() : can_rename_ && copy_and_publish());
    if (!is_published) {
      temporary_.reset();
      copy_in_place();
    }
    sync_folder(target_.parent_path());
  }

 private:
  /// Whether the target is an empty file that this process has open, as after mkstemp(). Its reader
  /// would never see a file that took its name.
  bool is_awaited() const {
    if (!old_ || old_->st_size > 0 || creation_ != Creation::Replace) return false;
    std::error_code unknown;
    return std::ranges::any_of(
        fs::directory_iterator("/proc/self/fd", unknown),
        [&](const auto& entry) { return fs::equivalent(entry.path(), target_, unknown); });
  }

  fs::path fresh_name() const {
    std::random_device random;
    return target_.parent_path() /
           fmt::format("{}{:08x}{:08x}.tmp", kTemporaryPrefix, random(), random());
  }

  /// Empty if the folder takes no new files, but the target is there to be written.
  Descriptor create_temporary(int access_mode) {
    const fs::path name = fresh_name();
    // Private until it has the old file's permissions.
    Descriptor file(
        ::open(name.c_str(), access_mode | O_CREAT | O_EXCL | O_CLOEXEC, old_ ? 0600 : 0666));
    if (!file && !(old_ && is_not_allowed()))
      platform::throw_errno("cannot create a file in the folder of", path_);
    if (file) temporary_.emplace(name);
    return file;
  }

  /// Leaves `file_` empty unless the folder takes a file that is written in any order.
  void create_named() {
    file_ = create_temporary(O_RDWR);
    if (!file_) return;
    // One byte, out of order, finds that out.
    if (::pwrite(file_.get(), "", 1, 1) == 1) {
      checked_call("cannot write", path_,
                   [&] { return ::ftruncate(file_.get(), 0) == 0 || is_not_allowed() ? 0 : -1; });
      return;
    }
    if (!is_not_allowed()) platform::throw_errno("cannot write", path_);
    file_.close();
    const TemporaryName renamed(fresh_name());
    can_rename_ = temporary_ && ::rename(temporary_->path().c_str(), renamed.path().c_str()) == 0;
    temporary_.reset();
  }

  void inherit_permissions(const Descriptor& file) const {
    if (!old_) return;
    mode_t mode = old_->st_mode & 0777;
    // Only root may give a file away. If not even the group can be kept, the new group must not
    // gain what the old one was allowed.
    if (::fchown(file.get(), old_->st_uid, old_->st_gid) != 0 &&
        ::fchown(file.get(), static_cast<uid_t>(-1), old_->st_gid) != 0) {
      mode &= ~mode_t{S_IRWXG} | (mode & S_IRWXO) << 3;
    }
    platform::copy_access_list(target_, file);
    // File systems without modes refuse this, and then there is nothing to keep.
    ::fchmod(file.get(), mode);
  }

  /// Gives the new file the target's name in one step. Returns false if the place cannot.
  bool publish() {
    if (!temporary_) {
      // A link cannot replace a file, but where there is none it needs no temporary name at all.
      if (platform::link_unnamed(file_, target_)) return true;
      if (creation_ == Creation::IfAbsent) return fall_back("cannot create");
      const fs::path name = fresh_name();
      if (!platform::link_unnamed(file_, name)) return fall_back("cannot create");
      temporary_.emplace(name);
    }
    const char* from = temporary_->path().c_str();
    if (creation_ == Creation::Replace)
      return ::rename(from, target_.c_str()) == 0 || fall_back("cannot replace");
    // Some file systems have no links, and others no such rename.
    return ::link(from, target_.c_str()) == 0 ||
           (is_not_allowed() && platform::rename_if_absent(from, target_)) ||
           fall_back("cannot create");
  }

  /// After a failed call: false if there is another way to try, and else it throws.
  bool fall_back(const char* action) const {
    if (!is_not_allowed()) platform::throw_errno(action, path_);
    return false;
  }

  bool copy_and_publish() {
    Descriptor copy = create_temporary(O_WRONLY);
    if (!copy) return false;
    inherit_permissions(copy);
    copy_to(std::move(copy));
    return publish();
  }

  // The old file is lost from here on, so this is the last resort. A kill leaves a file that is cut
  // short.
  void copy_in_place() const {
    const int flags =
        O_WRONLY | O_CREAT | O_CLOEXEC | (creation_ == Creation::IfAbsent ? O_EXCL : O_TRUNC);
    if (creation_ == Creation::Replace) require_room();
    std::optional<Overwriting> overwriting;
    if (old_ && creation_ == Creation::Replace) overwriting.emplace(*old_, path_);
    copy_to(Descriptor(
        checked_call("cannot write", path_, [&] { return ::open(target_.c_str(), flags, 0666); })));
  }

  void require_room() const {
    struct stat status{};
    checked_call("cannot write", path_, [&] { return ::fstat(file_.get(), &status); });
    std::error_code unknown;
    const fs::space_info space = fs::space(target_, unknown);
    if (!old_ || unknown || space.capacity == 0 ||
        std::cmp_less_equal(status.st_size - old_->st_size, space.available))
      return;
    throw PathError("there is no room for it, so the old file stays", path_,
                    std::errc::no_space_on_device);
  }

  /// Front to back, and not to be interrupted.
  void copy_to(Descriptor copy) const {
    Buffer buffer;
    const auto chunk = buffer.take(kChunkBytes);
    for (std::uint64_t offset = 0;;) {
      const std::size_t count = read_at(file_, offset, chunk, path_);
      if (count == 0) break;
      write_all(copy, chunk.first(count), path_);
      offset += count;
    }
    sync(copy, path_);
    // A mount of a bucket may upload the file only now.
    if (!copy.close()) platform::throw_errno("cannot write", path_);
  }

  fs::path path_;
  fs::path target_;
  std::optional<struct stat> old_;
  Creation creation_;
  Descriptor file_;
  bool is_beside_target_ = true;  ///< Whether `file_` is in the target's folder.
  bool can_rename_ = false;       ///< Whether that folder has renames, if `file_` is elsewhere.
  std::optional<TemporaryName> temporary_;
  std::optional<DirectWriter> direct_;
};

}  // namespace

std::unique_ptr<Sink> open_sink(const fs::path& path, Creation creation) {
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
  return std::make_unique<ReplacingSink>(path, std::move(target), old, creation);
}

}  // namespace tensorkeep
