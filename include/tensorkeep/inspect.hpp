#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/file.hpp"

// Comparing and verifying. All of it only reads, in bounded memory.
namespace tensorkeep {

/// 32 hex digits that depend on the value's content: not on devices, strides, what is shared, the
/// order of sets, a state dict's _metadata or a Checkpoint's random state. The order of dicts
/// counts. It is XXH3-128, which detects change but is no defence against a forger.
std::string digest(Node& root);

/// How far a tensor's values have moved.
struct Distance {
  std::uint64_t elements = 0;
  std::uint64_t changed = 0;
  double max_absolute = 0;  ///< NaN if a value became NaN, or stopped being one.
  double relative = 0;      ///< The norm of the change over the norm of the first tensor.
};

struct Difference {
  enum class Kind : std::uint8_t { Added, Removed, Reshaped, Changed };

  Kind kind;
  std::string path;    ///< Not escaped.
  std::string before;  ///< A description that is safe to print, or empty.
  std::string after;
  std::optional<Distance> distance{};
};

std::string_view name_of(Difference::Kind kind);

/// What differs between two values, paired by dotted path, in bounded memory. Devices, strides,
/// sharing, the order of keys, the kinds of containers and how a pickle spells a value do not
/// count.
std::vector<Difference> diff(Node& before, Node& after);

struct Damage {
  /// The tensors that it reaches, or else the record or step, if any. They are not escaped.
  std::vector<std::string> names;
  std::string cause;
};

/// Reads all of the file's data, and goes on past whatever fails its checksum.
std::vector<Damage> find_damage(const File& file);

/// Reads all of the file's data, takes each tensor that is not whole out of its value, and adds it
/// to File::lost. A dict loses the entry, and anywhere else None takes its place.
void drop_damaged_tensors(File& file);

/// What verify() found in one file, index with its shards, distributed checkpoint or store.
struct Verdict {
  enum class Status : std::uint8_t { Intact, NoChecksums, Damaged, NotChecked };

  std::string location;  ///< Not escaped.
  bool has_checksums = true;
  std::vector<Damage> damage{};
  std::string obstacle{};  ///< Why it could not be checked, or empty.

  Status status() const;
};

std::string_view name_of(Verdict::Status status);

/// Reads every byte of whatever open() takes, of each save in a file that has several, and of every
/// checkpoint file at any depth of a folder. There is at least one verdict. It throws only for the
/// address itself: if that is missing, is no checkpoint, or is a folder that holds none.
std::vector<Verdict> verify(const Address& address);

/// verify() for each. What would be thrown for one address becomes its verdict.
std::vector<Verdict> verify_all(const std::vector<Address>& addresses);

}  // namespace tensorkeep
