#include "terminal.hpp"

#include <unistd.h>

#include <cerrno>
#include <cstdio>

namespace tensorkeep::cli {

Style output_style() {
  const char* no_colour = std::getenv("NO_COLOR");
  return {::isatty(STDOUT_FILENO) == 1 && !(no_colour && *no_colour)};
}

void write_output(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw std::filesystem::filesystem_error("cannot write", "standard output",
                                            std::error_code(errno, std::generic_category()));
  }
}

Progress::Progress() {
  if (::isatty(STDERR_FILENO) != 1) return;
  bar_ = std::make_shared<ProgressBar>(
      [](std::string_view text) { std::fwrite(text.data(), 1, text.size(), stderr); });
}

void Progress::watch(Address& address) const {
  if (bar_) address = with_progress(std::move(address), bar_);
}

void Progress::finish() const {
  if (bar_) bar_->finish();
}

}  // namespace tensorkeep::cli
