#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include <fmt/format.h>

#include "io/parallel.hpp"
#include "io/posix/fault_guard.hpp"
#include "io/posix/files.hpp"
#include "io/posix/overwriting.hpp"
#include "io/posix/syscall.hpp"
#include "tensorkeep/error.hpp"

namespace tensorkeep {
namespace {

namespace fs = std::filesystem;
using platform::Descriptor;

std::string version_of(const struct stat& status) {
#ifdef __APPLE__
  const timespec changed = status.st_mtimespec;
#else
  const timespec changed = status.st_mtim;
#endif
  return fmt::format("{} {} {}.{}", status.st_ino, status.st_size, changed.tv_sec, changed.tv_nsec);
}

class FileSource final : public Source {
 public:
  FileSource(Descriptor file, const struct stat& status, fs::path path)
      : file_(std::move(file)),
        size_(status.st_size),
        path_(std::move(path)),
        version_(version_of(status)),
        use_(status, FileUse::Kind::Source) {
    constexpr std::uint64_t kLargeFile = std::uint64_t{32} << 20;
    if (size_ < kLargeFile) return;
    cache_.emplace(file_, size_);
    if (!cache_->is_cached(0, size_)) access_ = Access::Latent;
  }

  std::uint64_t size() const override { return size_; }
  Access access() const override { return access_; }
  std::string version() const override { return version_; }
  int descriptor() const override { return file_.get(); }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    out = out.first(std::min(out.size(), kChunkBytes));
    // For a header too, since the small pages of an ordinary read would split the huge ones.
    if (cache_ && access_ == Access::Latent && !cache_->is_cached(offset, out.size()))
      cache_->fill(offset, out.size());
    const std::size_t count = read_at(file_, offset, out, path_);
    use_.require_unchanged();
    return count;
  }

  Descriptor file_;
  std::uint64_t size_;
  fs::path path_;
  std::string version_;
  FileUse use_;
  Access access_ = Access::Parallel;
  std::optional<platform::PageCache> cache_;
};

/// For when descriptors are short. It is slower, but holds on to the file just as well.
class MappedSource final : public Source {
 public:
  MappedSource(platform::Mapping mapping, const struct stat& status)
      : mapping_(std::move(mapping)),
        version_(version_of(status)),
        use_(status, FileUse::Kind::Source) {}

  std::uint64_t size() const override { return mapping_.bytes().size(); }
  std::string version() const override { return version_; }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    const auto bytes = mapping_.bytes().subspan(offset, std::min(out.size(), kChunkBytes));
    // It faults if the file has been truncated.
    const bool is_there = FaultGuard().attempt([&] { std::ranges::copy(bytes, out.begin()); });
    mapping_.release(offset, bytes.size());
    use_.require_unchanged();
    return is_there ? bytes.size() : 0;
  }

  platform::Mapping mapping_;
  std::string version_;
  FileUse use_;
};

SourcePtr source_of(Descriptor file, const fs::path& path) {
  struct stat status{};
  checked_call("cannot open", path, [&] { return ::fstat(file.get(), &status); });
  if (S_ISDIR(status.st_mode)) throw PathError("it is a folder", path, std::errc::is_a_directory);
  if (S_ISREG(status.st_mode)) {
    if (!platform::has_descriptors_to_spare()) {
      if (auto mapping = platform::Mapping::to_read(file.get(), status.st_size)) {
        return std::make_shared<MappedSource>(std::move(mapping), status);
      }
    }
    return std::make_shared<FileSource>(std::move(file), status, path);
  }
  return spool([&](std::span<std::byte> out) {
    return checked_call("cannot read", path,
                        [&] { return ::read(file.get(), out.data(), out.size()); });
  });
}

}  // namespace

SourcePtr open_source(const fs::path& path) {
  const auto open = [&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC); };
  return source_of(Descriptor(checked_call("cannot open", path, open)), path);
}

SourcePtr open_descriptor(int descriptor, const fs::path& name) {
  const auto duplicate = [&] { return ::fcntl(descriptor, F_DUPFD_CLOEXEC, 0); };
  return source_of(Descriptor(checked_call("cannot open", name, duplicate)), name);
}

Descriptor create_scratch_file() {
  const fs::path folder = fs::temp_directory_path();
  std::string name = folder / "tensorkeep-XXXXXX";
  Descriptor file(checked_call("cannot create a temporary file", folder,
                               [&] { return ::mkostemp(name.data(), O_CLOEXEC); }));
  fs::remove(name);
  return file;
}

SourcePtr spool(const std::function<std::size_t(std::span<std::byte>)>& read) {
  const fs::path folder = fs::temp_directory_path();
  Descriptor file = create_scratch_file();
  Buffer buffer;
  const auto chunk = buffer.take(kChunkBytes / 4);
  while (const std::size_t count = read(chunk)) {
    write_all(file, chunk.first(count), folder);
    InterruptScope::poll();
  }
  return source_of(std::move(file), folder);
}

}  // namespace tensorkeep
