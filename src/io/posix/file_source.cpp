#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "io/posix/direct_file.hpp"
#include "io/posix/syscall.hpp"
#include "io/source.hpp"
#include "tensorkeep/error.hpp"

namespace tensorkeep {
namespace {

namespace fs = std::filesystem;
using platform::Descriptor;

std::atomic<std::uint64_t> bytes_read = 0;

class FileSource final : public Source {
 public:
  FileSource(Descriptor file, std::uint64_t size, fs::path path)
      : file_(std::move(file)), size_(size), path_(std::move(path)) {
    if (size < DirectFile::kSmallestFile) return;
    direct_.emplace(file_, O_RDONLY);
    cache_.emplace(file_, size);
    if (!cache_->is_cached(0, size)) access_ = Access::Latent;
  }

  std::uint64_t size() const override { return size_; }
  Access access() const override { return access_; }
  int descriptor() const override { return file_.get(); }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    std::size_t count = read_direct(offset, out);
    if (count == 0) {
      count = checked_call("cannot read", path_, [&] {
        return ::pread(file_.get(), out.data(), out.size(), static_cast<off_t>(offset));
      });
    }
    bytes_read += count;
    return count;
  }

  // Neither records nor tensors are aligned to pages, so direct reads pass through a buffer.
  std::size_t read_direct(std::uint64_t offset, std::span<std::byte> out) const {
    constexpr std::size_t kSmallestRead = std::size_t{128} << 10;
    constexpr std::size_t kAlignment = platform::kDirectAlignment;
    const std::size_t wanted = std::min(out.size(), kChunkBytes);
    if (wanted < kSmallestRead || !direct_ || !cache_ || !direct_->usable() ||
        cache_->is_cached(offset, wanted)) {
      return 0;
    }
    thread_local Buffer buffer;
    const std::size_t skip = offset % kAlignment;
    const auto aligned = buffer.take(kChunkBytes + kAlignment)
                             .first((skip + wanted + kAlignment - 1) / kAlignment * kAlignment);
    const std::size_t got = direct_->read(offset - skip, aligned);
    const std::size_t count = got > skip ? std::min(wanted, got - skip) : 0;
    std::copy_n(aligned.data() + skip, count, out.data());
    return count;
  }

  Descriptor file_;
  std::uint64_t size_;
  fs::path path_;
  Access access_ = Access::Parallel;
  mutable std::optional<DirectFile> direct_;
  std::optional<platform::CacheProbe> cache_;
};

SourcePtr source_of(Descriptor file, const fs::path& path) {
  struct stat status{};
  checked_call("cannot open", path, [&] { return ::fstat(file.get(), &status); });
  if (S_ISREG(status.st_mode)) {
    return std::make_shared<FileSource>(std::move(file), status.st_size, path);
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

SourcePtr open_regular_file(const fs::path& path) {
  // One look, since another process may remove the file between two.
  const fs::file_status status = fs::status(path);
  if (fs::exists(status) && !fs::is_regular_file(status))
    throw FormatError("it is not a regular file");
  return open_source(path);
}

bool is_inside_folder(std::string_view name) {
  const fs::path path(name);
  return !name.empty() && name.find('\0') == std::string_view::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

std::uint64_t bytes_read_from_files() { return bytes_read; }

SourcePtr spool(const std::function<std::size_t(std::span<std::byte>)>& read) {
  const fs::path directory = fs::temp_directory_path();
  std::string name = directory / "tensorkeep-XXXXXX";
  Descriptor file(checked_call("cannot create a temporary file", directory,
                               [&] { return ::mkostemp(name.data(), O_CLOEXEC); }));
  fs::remove(name);
  Buffer buffer;
  const auto chunk = buffer.take(kChunkBytes / 4);
  std::uint64_t size = 0;
  while (const std::size_t count = read(chunk)) {
    write_all(file, chunk.first(count), directory);
    size += count;
    InterruptScope::poll();
  }
  return std::make_shared<FileSource>(std::move(file), size, directory);
}

}  // namespace tensorkeep
