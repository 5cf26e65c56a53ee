#pragma once

#include <memory>
#include <string_view>

#include "tensorkeep/progress.hpp"
#include "tensorkeep/report.hpp"

namespace tensorkeep::cli {

/// Colour if standard output is a terminal and NO_COLOR is not set.
Style output_style();

/// Writes to standard output, and throws if that fails.
void write_output(std::string_view text);

/// A progress bar if standard error is a terminal, and else nothing.
class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { finish(); }

  void watch(Address& address) const;
  void finish() const;

 private:
  std::shared_ptr<ProgressBar> bar_;
};

}  // namespace tensorkeep::cli
