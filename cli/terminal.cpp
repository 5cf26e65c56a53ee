#include "terminal.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include <fmt/format.h>

#include "base/text.hpp"
#include "io/posix/platform.hpp"
#include "io/source.hpp"

namespace tensorkeep::cli {

Style output_style() {
  const char* no_colour = std::getenv("NO_COLOR");
  return {::isatty(STDOUT_FILENO) == 1 && !(no_colour && *no_colour)};
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    platform::throw_errno("cannot write", "standard output");
  }
}

ProgressBar::ProgressBar(std::uint64_t bytes) {
  constexpr std::uint64_t kWorthShowing = std::uint64_t{64} << 20;
  if (::isatty(STDERR_FILENO) != 1 || bytes < kWorthShowing) return;
  ticks_.emplace([this, bytes, start = bytes_read_from_files()] {
    fmt::print(stderr, "{}", progress_line(bytes_read_from_files() - start, bytes));
    is_drawn_ = true;
  });
}

ProgressBar::~ProgressBar() {
  if (is_drawn_) std::fputs("\r\x1b[K", stderr);
}

}  // namespace tensorkeep::cli
