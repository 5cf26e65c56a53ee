#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "inspect/verify.hpp"

namespace tensorkeep {

/// What verifying found in one file, one index and its shards, one distributed checkpoint or one
/// store.
struct Verdict {
  enum class Status : std::uint8_t { Intact, NoChecksums, Damaged, NotChecked };

  std::filesystem::path path;
  bool has_checksums = true;
  std::vector<Damage> damage{};
  std::string obstacle{};  ///< Why it could not be checked, or empty.

  Status status() const;
};

std::string_view name_of(Verdict::Status status);

/// Reads every byte of whatever open() takes, of each save in a file that has several, and of every
/// checkpoint file at any depth of a folder. There is at least one verdict. It throws only for
/// `path` itself: if that is missing, is no checkpoint, or is a folder that holds none.
std::vector<Verdict> verify_path(const std::filesystem::path& path);

}  // namespace tensorkeep
