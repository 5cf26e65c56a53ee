#pragma once

#include <unordered_map>

#include "io/cursor.hpp"
#include "tensorkeep/value.hpp"

namespace tensorkeep {

/// The long byte strings of one pickle, held as storages while their nodes stay empty. Nearly all
/// are the data of NumPy arrays, which then take the storages as they are. Any other node must be
/// filled before its content is looked at.
class LongStrings {
 public:
  /// Shorter ones are not worth it.
  static constexpr std::uint64_t kShortest = std::uint64_t{4} << 10;

  /// With `file`, which is what the cursor reads, bytes may be left there until they are needed.
  explicit LongStrings(SourcePtr file = nullptr) : file_(std::move(file)) {}

  /// Takes the content of an empty Bytes from the input.
  void take_bytes(Node& node, Cursor& input, std::uint64_t size);

  /// The same for an empty Text that is expected to spell bytes. Any other is filled at once.
  void take_text(Node& node, Cursor& input, std::uint64_t size);

  /// Makes Bytes of an Object that encodes such a text. Returns their size, or 0 for any other.
  std::uint64_t encode(Node& call);

  /// Gives the node its content, if that is held here.
  void fill(Node& node);

  /// The same for all that `root` reaches.
  void fill_under(Node& root);

  /// By node. Those of a Text are its code points.
  const std::unordered_map<const Node*, StoragePtr>& held() const { return held_; }

 private:
  SourcePtr file_;
  std::unordered_map<const Node*, StoragePtr> held_;
};

}  // namespace tensorkeep
