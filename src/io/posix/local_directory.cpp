#include <fcntl.h>
#include <sys/stat.h>

#include "io/posix/files.hpp"
#include "io/posix/syscall.hpp"

namespace tensorkeep {
namespace {

namespace fs = std::filesystem;

// So that they survive a power loss.
void create_folders(const fs::path& path) {
  if (fs::is_directory(path)) return;
  const fs::path parent = fs::absolute(path).parent_path();
  create_folders(parent);
  fs::create_directory(path);
  sync_folder(parent);
}

class LocalDirectory final : public Directory {
 public:
  explicit LocalDirectory(fs::path path) : path_(std::move(path)) {}

  std::string location(const std::string& name) const override {
    return name.empty() ? here() : path_ / name;
  }

  std::string identity() const override { return fs::weakly_canonical(fs::absolute(here())); }

  Guarantees guarantees() const override {
    return {.replaces_atomically = true, .creates_exclusively = true};
  }

  std::vector<std::string> list() const override {
    std::vector<std::string> names;
    if (!fs::exists(here())) return names;
    for (const auto& entry : fs::directory_iterator(here()))
      names.push_back(entry.path().filename());
    return names;
  }

  std::optional<Status> status(const std::string& name) const override {
    struct stat status{};
    if (::stat((path_ / name).c_str(), &status) != 0) {
      if (errno != ENOENT && errno != ENOTDIR) platform::throw_errno("cannot open", path_ / name);
      return std::nullopt;
    }
    if (S_ISREG(status.st_mode))
      return Status{Status::Kind::File, static_cast<std::uint64_t>(status.st_size)};
    return Status{S_ISDIR(status.st_mode) ? Status::Kind::Folder : Status::Kind::Other};
  }

  DirectoryPtr subfolder(const std::string& name) const override {
    return local_directory(path_ / name);
  }

  SourcePtr open(const std::string& name) const override {
    const std::optional<Status> found = status(name);
    if (found && found->kind == Status::Kind::Other) throw FormatError("it is not a regular file");
    return open_any(name);
  }

  SourcePtr open_any(const std::string& name) const override { return open_source(path_ / name); }

  void make() const override { create_folders(here()); }

  std::unique_ptr<Sink> create(const std::string& name, Creation creation) const override {
    return open_sink(path_ / name, creation);
  }

  void remove(const std::string& name) const override {
    const fs::path path = path_ / name;
    checked_call("cannot remove", path,
                 [&] { return ::unlink(path.c_str()) == 0 || errno == ENOENT ? 0 : -1; });
  }

  void sync() const override {
    if (fs::exists(here())) sync_folder(here());
  }

  // There are such files only on a file system that has no unnamed ones.
  void remove_abandoned() const override {
    const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(24);
    std::error_code gone;
    for (const auto& entry : fs::directory_iterator(here(), gone)) {
      const bool is_temporary = entry.path().filename().string().starts_with(kTemporaryPrefix);
      if (is_temporary && entry.last_write_time(gone) < long_ago && !gone) fs::remove(entry, gone);
    }
  }

 private:
  fs::path here() const { return path_.empty() ? "." : path_; }

  fs::path path_;  ///< Empty for the current folder, so that errors name files as their users did.
};

}  // namespace

void sync_folder(const fs::path& path) {
  const platform::Descriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) return sync(folder, path);
  // A folder that may be written but not read cannot be synced.
  if (errno != EACCES) platform::throw_errno("cannot sync", path);
}

DirectoryPtr local_directory(fs::path path) {
  return std::make_shared<LocalDirectory>(std::move(path));
}

}  // namespace tensorkeep
