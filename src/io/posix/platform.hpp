#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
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
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// Throws errno as a filesystem_error. `action` reads like "cannot open".
[[noreturn]] void throw_errno(const std::string& action, const std::filesystem::path& path);

/// Direct I/O needs offsets, sizes and addresses that are multiples of this.
constexpr std::size_t kDirectAlignment = 4096;

/// The same file once more, bypassing the page cache. Empty where that is not supported.
Descriptor reopen_direct(const Descriptor& file, int access_mode);

/// A file without a name, which vanishes with the process. Empty where that is not supported.
Descriptor create_unnamed(const std::filesystem::path& directory);

/// Names a file from create_unnamed(). On failure, returns false and sets errno.
bool link_unnamed(const Descriptor& file, const std::filesystem::path& path);

/// Whether `link` stands for an open file rather than for a name, as /proc/self/fd/1 does.
bool is_descriptor_link(const std::filesystem::path& link);

/// Sets disk space aside. Returns false, with errno set, only if the space cannot be had.
bool preallocate(const Descriptor& file, std::uint64_t size);

/// Starts writing a range to disk, without waiting.
void start_writeback(const Descriptor& file, std::uint64_t offset, std::uint64_t size);

/// Gives `to` the access control list of `from`, or none if that has none.
void copy_access_list(const std::filesystem::path& from, const Descriptor& to);

/// Tells which parts of a file are in the page cache.
class CacheProbe {
 public:
  CacheProbe(const Descriptor& file, std::uint64_t size);
  CacheProbe(const CacheProbe&) = delete;
  CacheProbe& operator=(const CacheProbe&) = delete;
  ~CacheProbe();

  /// Whether most of the range is cached, by a sample. True if there is no way to tell.
  bool is_cached(std::uint64_t offset, std::uint64_t size) const;

 private:
  std::span<std::byte> mapping_;
};

/// Asks for huge pages behind memory that is about to be filled.
void advise_huge_pages(std::span<std::byte> memory);

/// Faults memory in with one call, which is much cheaper than a fault for each page.
void prefault(std::span<std::byte> memory);

/// The cores that this process may use, given its affinity and its container's quota.
unsigned available_cpus();

}  // namespace tensorkeep::platform
