#include "io/parallel.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#include "io/posix/platform.hpp"

namespace tensorkeep {
namespace {

thread_local InterruptScope* current_scope = nullptr;

}  // namespace

// Mapped rather than allocated: freeing a block this large would make malloc serve later tensors
// from its heap, where they cannot be returned to the system one by one.
std::span<std::byte> Buffer::take(std::size_t size) {
  if (size > memory_.get_deleter().size) {
    std::size_t capacity = std::max(size, 2 * memory_.get_deleter().size);
    // Linux aligns a mapping to huge pages only if it is made of whole ones. A direct write from
    // small pages is split into many requests.
    constexpr std::size_t kHugePage = std::size_t{2} << 20;
    if (capacity > kHugePage) capacity += -capacity % kHugePage;
    void* memory =
        ::mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    memory_ = {static_cast<std::byte*>(memory), Release{capacity}};
    platform::advise_huge_pages({memory_.get(), size});
  }
  return {memory_.get(), size};
}

void Buffer::Release::operator()(std::byte* memory) const { ::munmap(memory, size); }

InterruptScope::InterruptScope(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(current_scope, this)) {}

InterruptScope::~InterruptScope() { current_scope = outer_; }

void InterruptScope::poll() {
  constexpr std::chrono::milliseconds kInterval{50};
  if (current_scope && std::chrono::steady_clock::now() - current_scope->last_check_ >= kInterval) {
    poll_now();
  }
}

void InterruptScope::poll_now() {
  if (!current_scope) return;
  current_scope->check_();
  current_scope->last_check_ = std::chrono::steady_clock::now();
}

unsigned worker_count(Access access, unsigned most) {
  if (access == Access::Sequential) return 1;
  unsigned count = most;
  if (access == Access::Parallel) count = std::min(count, platform::available_cpus());
  if (const char* setting = std::getenv("TENSORKEEP_THREADS")) {
    const long cap = std::strtol(setting, nullptr, 10);
    if (cap > 0 && cap < count) count = static_cast<unsigned>(cap);
  }
  return count;
}

void parallel_for(std::size_t count, unsigned workers,
                  const std::function<void(std::size_t, Buffer&)>& task) {
  std::atomic<std::size_t> next = 0;
  std::exception_ptr failure;
  std::mutex failure_mutex;
  const auto work = [&] {
    try {
      Buffer buffer;
      for (std::size_t index = next++; index < count; index = next++) {
        task(index, buffer);
        InterruptScope::poll();
      }
    } catch (...) {
      next = count;
      const std::scoped_lock lock(failure_mutex);
      if (!failure) failure = std::current_exception();
    }
  };
  const std::size_t wanted = std::min<std::size_t>(workers, count);
  std::vector<std::thread> helpers;
  helpers.reserve(wanted);
  try {
    while (helpers.size() + 1 < wanted) helpers.emplace_back(work);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // At the process's limit of threads or memory, fewer workers do the same job.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tensorkeep
