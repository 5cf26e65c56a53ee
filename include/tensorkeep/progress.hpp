#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>

#include "tensorkeep/io.hpp"

namespace tensorkeep {

/// Counts bytes from any thread, and draws a bar for a terminal once that has taken half a second.
class ProgressBar {
 public:
  /// `draw` writes its text to the terminal. It is called on any thread, but by one at a time.
  explicit ProgressBar(std::function<void(std::string_view)> draw);

  void expect(std::uint64_t bytes);
  void advance(std::uint64_t bytes);

  /// Erases the bar, which is never drawn again.
  void finish();

 private:
  std::function<void(std::string_view)> draw_;
  std::mutex mutex_;
  std::uint64_t done_ = 0;
  std::uint64_t total_ = 0;
  std::chrono::steady_clock::time_point next_draw_;
  bool is_drawn_ = false;
};

/// `address`, with all that is read or written through it counted by `bar`.
Address with_progress(Address address, std::shared_ptr<ProgressBar> bar);

}  // namespace tensorkeep
