#include "io/posix/local_directory.hpp"

#include <fcntl.h>

#include "io/posix/syscall.hpp"

namespace tensorkeep {
namespace {

namespace fs = std::filesystem;

class LocalDirectory final : public Directory {
 public:
  explicit LocalDirectory(fs::path path) : path_(std::move(path)) {}

  fs::path location() const override { return path_; }

  std::vector<std::string> list() const override {
    std::vector<std::string> names;
    if (!fs::exists(path_)) return names;
    for (const auto& entry : fs::directory_iterator(path_))
      names.push_back(entry.path().filename());
    return names;
  }

  SourcePtr open(const std::string& name) const override { return open_regular_file(path_ / name); }

  std::unique_ptr<Sink> create(const std::string& name) const override {
    create_folders(path_);
    return open_sink(path_ / name);
  }

  void remove(const std::string& name) const override { fs::remove(path_ / name); }

 private:
  fs::path path_;
};

}  // namespace

void sync_folder(const fs::path& path) {
  const platform::Descriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) return sync(folder, path);
  // A folder that may be written but not read cannot be synced.
  if (errno != EACCES) platform::throw_errno("cannot sync", path);
}

void create_folders(const fs::path& path) {
  if (fs::is_directory(path)) return;
  const fs::path parent = fs::absolute(path).parent_path();
  create_folders(parent);
  fs::create_directory(path);
  sync_folder(parent);
}

void remove_file(const fs::path& path) {
  checked_call("cannot remove", path, [&] { return ::unlink(path.c_str()); });
}

void remove_stale_temporaries(const fs::path& folder) {
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::hours(24);
  std::error_code gone;
  for (const auto& entry : fs::directory_iterator(folder, gone)) {
    const bool is_temporary = entry.path().filename().string().starts_with(kTemporaryPrefix);
    if (is_temporary && entry.last_write_time(gone) < long_ago && !gone) fs::remove(entry, gone);
  }
}

DirectoryPtr local_directory(fs::path path) {
  return std::make_shared<LocalDirectory>(std::move(path));
}

}  // namespace tensorkeep
