#pragma once

#include "tensorkeep/report.hpp"
#include "tensorkeep/store.hpp"
#include "terminal.hpp"

// What each command does. arguments.cpp parses their options. Each returns the exit status.
namespace tensorkeep::cli {

constexpr int kFine = 0;
constexpr int kDiffersOrDamaged = 1;
constexpr int kFailed = 2;

struct Options {
  Address input;
  Address other;  ///< The second file, the output or the page. It has no folder if none was named.
  bool json = false;
  Progress progress;

  ShowOptions show;
  bool html = false;

  Conversion conversion;
  Output output;
  ReadOptions reading;
  std::vector<Address> inputs;  ///< Of a command that takes several, in place of `input`.

  Retention retention;
  bool dry_run = false;
  bool overwrite = false;

  /// Erases the progress bar, and writes to standard output.
  void print(std::string_view text) const {
    progress.finish();
    write_output(text);
  }
};

int show(const Options& options);
int verify(const Options& options);
int diff(const Options& options);
int convert(const Options& options);
int average(const Options& options);
int log(const Options& options);
int export_step(const Options& options);
int prune(const Options& options);
int import_run(const Options& options);
int copy(const Options& options);
int repair(const Options& options);

}  // namespace tensorkeep::cli
