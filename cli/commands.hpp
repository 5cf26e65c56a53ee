#pragma once

#include <optional>
#include <string>

#include "model/convert.hpp"
#include "tensorkeep/store.hpp"

// What each command does. main.cpp parses their options. Each returns the exit status.
namespace tensorkeep::cli {

constexpr int kFine = 0;
constexpr int kDiffersOrDamaged = 1;
constexpr int kFailed = 2;

struct Options {
  std::string path;
  std::string other_path;
  bool json = false;

  bool all = false;
  bool sizes = false;
  bool stats = false;
  std::optional<std::string> html;  ///< Where the page goes: empty for standard output.

  Conversion conversion;
  std::string format;
  std::uint64_t max_shard_size = 0;

  Retention retention;
  bool dry_run = false;
};

int show(const Options& options);
int verify(const Options& options);
int diff(const Options& options);
int convert(const Options& options);
int log(const Options& options);
int export_step(const Options& options);
int prune(const Options& options);

}  // namespace tensorkeep::cli
