#pragma once

#include <utility>

namespace tensorkeep {

/// This thread's spare buffer, so that its pages are touched once. A call that is nested in the
/// holder's, as from a signal handler of Python's, gets a new one. Each `Use` has its own.
template <class Buffer, class Use = Buffer>
class Lease {
 public:
  Lease() : buffer_(std::exchange(spare(), {})) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { spare() = std::move(buffer_); }

  Buffer& operator*() { return buffer_; }
  Buffer* operator->() { return &buffer_; }

 private:
  static Buffer& spare() {
    thread_local Buffer buffer;
    return buffer;
  }

  Buffer buffer_;
};

}  // namespace tensorkeep
