#include "io/posix/fault_guard.hpp"

#include <array>
#include <atomic>
#include <csetjmp>
#include <csignal>
#include <mutex>

namespace tensorkeep {
namespace {

struct Handler {
  int signal;
  struct sigaction previous{};
};

std::array<Handler, 2> handlers{Handler{SIGSEGV}, Handler{SIGBUS}};
std::mutex handlers_mutex;
int live_guards = 0;

/// Where this thread's attempt() goes on after a fault, or null outside one.
thread_local std::atomic<sigjmp_buf*> landing = nullptr;

void on_fault(int signal, siginfo_t* details, void* /*context*/) {
  const bool was_sent = details->si_code <= 0;
  if (sigjmp_buf* target = landing.load(); target && !was_sent) siglongjmp(*target, 1);

  // It is someone else's. A fault recurs once this returns, and then reaches their handler. That is
  // forgotten here, since it may in turn pass the fault back to this one.
  for (Handler& handler : handlers) {
    if (handler.signal != signal) continue;
    ::sigaction(signal, &handler.previous, nullptr);
    handler.previous = {};
  }
  if (was_sent) ::raise(signal);
}

bool is_installed(int signal) {
  struct sigaction current{};
  ::sigaction(signal, nullptr, &current);
  return current.sa_sigaction == on_fault;
}

}  // namespace

FaultGuard::FaultGuard() {
  struct sigaction ours{};
  ours.sa_sigaction = on_fault;
  // The signal stays unblocked, so that a jump out of the handler has no mask to restore.
  ours.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
  const std::scoped_lock lock(handlers_mutex);
  ++live_guards;
  for (Handler& handler : handlers) {
    if (!is_installed(handler.signal)) ::sigaction(handler.signal, &ours, &handler.previous);
  }
}

FaultGuard::~FaultGuard() {
  const std::scoped_lock lock(handlers_mutex);
  if (--live_guards > 0) return;
  for (const Handler& handler : handlers) {
    if (is_installed(handler.signal)) ::sigaction(handler.signal, &handler.previous, nullptr);
  }
}

bool FaultGuard::attempt(const std::function<void()>& read) const {
  sigjmp_buf here;
  if (sigsetjmp(here, 0) != 0) {
    landing.store(nullptr, std::memory_order_relaxed);
    return false;
  }
  landing.store(&here, std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  read();
  std::atomic_signal_fence(std::memory_order_seq_cst);
  landing.store(nullptr, std::memory_order_relaxed);
  return true;
}

}  // namespace tensorkeep
