#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <utility>

// Every call that only Linux has. Each one is a hint, or says when it is unavailable, so that
// callers have a portable way on. TENSORKEEP_PORTABLE_IO=1 takes that way for all reads and writes.
namespace tensorkeep::platform {

/// An open file, closed on destruction.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  /// Closes it now, and returns false, with errno set, if that reports a failed write.
  bool close();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// Whether those that are open now are under a quarter of the process's limit.
bool has_descriptors_to_spare();

/// The start of a file in memory. It keeps the file, and needs no descriptor.
class Mapping {
 public:
  /// Each is empty, with errno set, if the file cannot be mapped.
  static Mapping to_read(int descriptor, std::uint64_t size);
  /// For the memory of tensors.
  static Mapping copy_on_write(int descriptor, std::uint64_t size);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept
      : bytes_(std::exchange(other.bytes_, {})), use_(std::move(other.use_)) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    std::swap(use_, other.use_);
    return *this;
  }
  ~Mapping();

  std::span<std::byte> bytes() const { return bytes_; }
  explicit operator bool() const { return !bytes_.empty(); }

  /// Gives back the pages of a range that has been read. The next read maps them again.
  void release(std::uint64_t offset, std::uint64_t size) const;

 private:
  Mapping(int descriptor, std::uint64_t size, int protection, int flags);

  std::span<std::byte> bytes_;
  std::shared_ptr<const void> use_;  ///< Its FileUse, if it is copy_on_write().
};

/// Throws errno as a filesystem_error. `action` reads like "cannot open".
[[noreturn]] void throw_errno(const std::string& action, const std::filesystem::path& path);

/// Direct I/O needs offsets, sizes and addresses that are multiples of this.
constexpr std::size_t kDirectAlignment = 4096;

/// The same file once more, for writes that bypass the page cache. Empty where that is not
/// supported.
Descriptor reopen_direct(const Descriptor& file);

/// A file without a name, which vanishes with the process. Empty where that is not supported.
Descriptor create_unnamed(const std::filesystem::path& directory);

/// Names a file from create_unnamed(). On failure, returns false and sets errno.
bool link_unnamed(const Descriptor& file, const std::filesystem::path& path);

/// Returns false, with errno set, if there is such a file or the system cannot promise that.
bool rename_if_absent(const std::filesystem::path& from, const std::filesystem::path& to);

/// Whether `link` stands for an open file rather than for a name, as /proc/self/fd/1 does.
bool is_descriptor_link(const std::filesystem::path& link);

/// Sets disk space aside. Returns false, with errno set, only if the space cannot be had.
bool preallocate(const Descriptor& file, std::uint64_t size);

/// Frees the disk space of a range, which then reads as zeros.
void punch_hole(const Descriptor& file, std::uint64_t offset, std::uint64_t size);

/// Starts writing a range to disk, without waiting.
void start_writeback(const Descriptor& file, std::uint64_t offset, std::uint64_t size);

/// Gives `to` the access control list of `from`, or none if that has none.
void copy_access_list(const std::filesystem::path& from, const Descriptor& to);

/// One file in the page cache.
class PageCache {
 public:
  PageCache(const Descriptor& file, std::uint64_t size);

  /// Whether most of the range is cached, by a sample. True if there is no way to tell.
  bool is_cached(std::uint64_t offset, std::uint64_t size) const;

  /// Brings a range in, in huge pages where the file system has them. That is as fast as direct
  /// I/O, where an ordinary read is not, and other processes then find the bytes there.
  void fill(std::uint64_t offset, std::uint64_t size) const;

 private:
  Mapping mapping_;
};

/// Asks for huge pages behind memory that is about to be filled.
void advise_huge_pages(std::span<std::byte> memory);

/// A forked child gets zeros in place of this memory.
void leave_out_of_forks(std::span<std::byte> memory);

/// Faults new memory in with one call, which is much cheaper than a fault for each page.
void prefault(std::span<std::byte> memory);

/// The cores that this process may use, given its affinity and its container's quota.
unsigned available_cpus();

}  // namespace tensorkeep::platform
