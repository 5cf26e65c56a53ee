#include "io/posix/platform.hpp"
#include "io/posix/overwriting.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <string_view>
#include <thread>
#include <vector>

#ifdef __linux__
#include <linux/magic.h>
#include <sched.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#endif

namespace tensorkeep::platform {

namespace fs = std::filesystem;

namespace {

std::atomic<std::size_t> open_descriptors = 0;

std::size_t page_size() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

}  // namespace

Descriptor::Descriptor(int fd) : fd_(fd) {
  if (fd_ >= 0) ++open_descriptors;
}

Descriptor::~Descriptor() { close(); }

bool Descriptor::close() {
  if (fd_ < 0) return true;
  --open_descriptors;
  return ::close(std::exchange(fd_, -1)) == 0 || errno == EINTR;
}

bool has_descriptors_to_spare() {
  rlimit limit{};
  return ::getrlimit(RLIMIT_NOFILE, &limit) != 0 || open_descriptors < limit.rlim_cur / 4;
}

Mapping::Mapping(int descriptor, std::uint64_t size, int protection, int flags) {
  void* address = ::mmap(nullptr, size, protection, flags, descriptor, 0);
  if (address != MAP_FAILED) bytes_ = {static_cast<std::byte*>(address), size};
}

Mapping Mapping::to_read(int descriptor, std::uint64_t size) {
  return {descriptor, size, PROT_READ, MAP_SHARED};
}

Mapping Mapping::copy_on_write(int descriptor, std::uint64_t size) {
  struct stat status{};
  if (::fstat(descriptor, &status) != 0) return {};
  Mapping mapping(descriptor, size, PROT_READ | PROT_WRITE, MAP_PRIVATE);
  if (mapping) mapping.use_ = std::make_shared<FileUse>(status, FileUse::Kind::Tensors);
  return mapping;
}

Mapping::~Mapping() {
  if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
}

void Mapping::release(std::uint64_t offset, std::uint64_t size) const {
  const std::uint64_t skip = offset % page_size();
  ::madvise(bytes_.data() + offset - skip, size + skip, MADV_DONTNEED);
}

void throw_errno(const std::string& action, const fs::path& path) {
  throw fs::filesystem_error(action, path, std::error_code(errno, std::generic_category()));
}

#ifdef __linux__

namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

bool portable_only() {
  static const bool portable = [] {
    const char* setting = std::getenv("TENSORKEEP_PORTABLE_IO");
    return setting && std::string_view(setting) == "1";
  }();
  return portable;
}

std::string proc_path(const Descriptor& file) {
  return "/proc/self/fd/" + std::to_string(file.get());
}

// Advice covers whole pages, so it is given for those that lie entirely inside `memory`.
void advise(std::span<std::byte> memory, int advice) {
  const std::size_t page = page_size();
  const std::size_t skip = -reinterpret_cast<std::uintptr_t>(memory.data()) % page;
  if (portable_only() || memory.size() < skip + page) return;
  ::madvise(memory.data() + skip, (memory.size() - skip) / page * page, advice);
}

bool is_resident(std::byte* address) {
  unsigned char status = 1;
  ::mincore(address - reinterpret_cast<std::uintptr_t>(address) % page_size(), 1, &status);
  return (status & 1U) != 0;
}

// A container sees its own control group at the root: version 2, or else version 1.
unsigned cpu_quota() {
  long long quota = 0;
  long long period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<unsigned>((quota + period - 1) / period) : ~0U;
}

}  // namespace

Descriptor reopen_direct(const Descriptor& file) {
  if (portable_only()) return {};
  return Descriptor(::open(proc_path(file).c_str(), O_WRONLY | O_DIRECT | O_CLOEXEC));
}

Descriptor create_unnamed(const fs::path& directory) {
  if (portable_only()) return {};
  Descriptor file(::open(directory.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666));
  // Without /proc the file could never be given a name.
  if (file && ::access(proc_path(file).c_str(), F_OK) != 0) return {};
  return file;
}

bool link_unnamed(const Descriptor& file, const fs::path& path) {
  return ::linkat(AT_FDCWD, proc_path(file).c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) ==
         0;
}

bool rename_if_absent(const fs::path& from, const fs::path& to) {
  return ::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0;
}

bool is_descriptor_link(const fs::path& link) {
  struct statfs file_system{};
  return ::statfs(link.parent_path().c_str(), &file_system) == 0 &&
         file_system.f_type == PROC_SUPER_MAGIC;
}

bool preallocate(const Descriptor& file, std::uint64_t size) {
  if (portable_only() || ::fallocate(file.get(), 0, 0, static_cast<off_t>(size)) == 0) return true;
  return errno != ENOSPC && errno != EDQUOT && errno != EFBIG;
}

void punch_hole(const Descriptor& file, std::uint64_t offset, std::uint64_t size) {
  ::fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
              static_cast<off_t>(size));
}

void start_writeback(const Descriptor& file, std::uint64_t offset, std::uint64_t size) {
  if (portable_only()) return;
  ::sync_file_range(file.get(), static_cast<off_t>(offset), static_cast<off_t>(size),
                    SYNC_FILE_RANGE_WRITE);
}

void copy_access_list(const fs::path& from, const Descriptor& to) {
  constexpr const char* kName = "system.posix_acl_access";
  std::vector<char> list(std::size_t{64} << 10);
  const ssize_t size = ::getxattr(from.c_str(), kName, list.data(), list.size());
  if (size > 0) {
    ::fsetxattr(to.get(), kName, list.data(), static_cast<std::size_t>(size), 0);
  } else {
    ::fremovexattr(to.get(), kName);
  }
}

PageCache::PageCache(const Descriptor& file, std::uint64_t size) {
  if (portable_only()) return;
  mapping_ = Mapping::to_read(file.get(), size);
  advise(mapping_.bytes(), MADV_HUGEPAGE);
}

bool PageCache::is_cached(std::uint64_t offset, std::uint64_t size) const {
  if (!mapping_) return true;
  constexpr std::uint64_t kSamples = 5;
  std::uint64_t cached = 0;
  for (std::uint64_t i = 0; i < kSamples; ++i) {
    const std::uint64_t at = offset + size / (2 * kSamples) * (2 * i + 1);
    cached += is_resident(mapping_.bytes().data() + at) ? 1 : 0;
  }
  return cached > kSamples / 2;
}

void PageCache::fill(std::uint64_t offset, std::uint64_t size) const {
  constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, which older C libraries lack.
  if (!mapping_) return;
  const std::uint64_t skip = offset % page_size();
  ::madvise(mapping_.bytes().data() + offset - skip, size + skip, kPopulateRead);
  // A huge page is mapped whole, and would count as this process's memory.
  const std::uint64_t begin = offset - offset % kHugePage;
  const std::uint64_t end = offset + size + -(offset + size) % kHugePage;
  mapping_.release(begin, std::min<std::uint64_t>(end, mapping_.bytes().size()) - begin);
}

void advise_huge_pages(std::span<std::byte> memory) {
  if (memory.size() >= kHugePage) advise(memory, MADV_HUGEPAGE);
}

void leave_out_of_forks(std::span<std::byte> memory) { advise(memory, MADV_WIPEONFORK); }

void prefault(std::span<std::byte> memory) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older C libraries lack.
  constexpr std::size_t kWorthACall = std::size_t{64} << 10;
  // Going over pages that are there already takes half as long as filling them.
  if (memory.size() >= kWorthACall && !is_resident(&memory[memory.size() / 2]))
    advise(memory, kPopulateWrite);
}

unsigned available_cpus() {
  static const unsigned quota = cpu_quota();
  cpu_set_t cpus;
  const unsigned allowed = ::sched_getaffinity(0, sizeof cpus, &cpus) == 0
                               ? static_cast<unsigned>(CPU_COUNT(&cpus))
                               : std::thread::hardware_concurrency();
  return std::max(1U, std::min(allowed, quota));
}

#else

Descriptor reopen_direct(const Descriptor&) { return {}; }
Descriptor create_unnamed(const fs::path&) { return {}; }
bool link_unnamed(const Descriptor&, const fs::path&) { return false; }
bool rename_if_absent(const fs::path&, const fs::path&) { return false; }
bool is_descriptor_link(const fs::path&) { return false; }
bool preallocate(const Descriptor&, std::uint64_t) { return true; }
void punch_hole(const Descriptor&, std::uint64_t, std::uint64_t) {}
void start_writeback(const Descriptor&, std::uint64_t, std::uint64_t) {}
void copy_access_list(const fs::path&, const Descriptor&) {}
PageCache::PageCache(const Descriptor&, std::uint64_t) {}
bool PageCache::is_cached(std::uint64_t, std::uint64_t) const { return true; }
void PageCache::fill(std::uint64_t, std::uint64_t) const {}
void advise_huge_pages(std::span<std::byte>) {}
void leave_out_of_forks(std::span<std::byte>) {}
void prefault(std::span<std::byte>) {}
unsigned available_cpus() { return std::max(1U, std::thread::hardware_concurrency()); }

#endif

}  // namespace tensorkeep::platform
