#pragma once

#include <optional>
#include <string_view>

#include "io/parallel.hpp"
#include "report/text.hpp"

namespace tensorkeep::cli {

/// Colour if standard output is a terminal and NO_COLOR is not set.
Style output_style();

/// Writes to standard output, and throws if that fails.
void print(std::string_view text);

/// While it lives, a long read of about `bytes` shows its progress, if standard error is a
/// terminal.
class ProgressBar {
 public:
  explicit ProgressBar(std::uint64_t bytes);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

 private:
  bool is_drawn_ = false;
  std::optional<InterruptScope> ticks_;
};

}  // namespace tensorkeep::cli
