#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/scratch.hpp"
#include "formats/pickle/opcodes.hpp"
#include "tensorkeep/value.hpp"

namespace tensorkeep {

/// Writes a graph as a pickle of protocol 2, in the opcodes that torch's restricted loader knows
/// wherever they can express the value. The bytes depend on the graph's content and sharing alone:
/// equal short strings are written once, and sets in sorted order.
class PickleWriter {
 public:
  PickleWriter() = default;
  PickleWriter(const PickleWriter&) = delete;
  PickleWriter& operator=(const PickleWriter&) = delete;
  virtual ~PickleWriter() = default;

  /// Call it once. The result borrows from the graph. Throws an Error if the value is past a limit.
  StoragePtr dump(const Node& root);

 protected:
  /// Leaves the tensor on the pickle's stack, using the members below.
  virtual void write_tensor(const Tensor& tensor) = 0;

  void write(const Node& node);
  void op(Op code) {
    out_ += static_cast<char>(code);
    ++instructions_;
  }
  void boolean(bool value) { op(value ? Op::NewTrue : Op::NewFalse); }
  void integer(std::int64_t value);
  void integers(const Shape& values);
  /// These three are remembered or borrowed, so they must outlive the writer and dump()'s result.
  void text(std::string_view utf8);
  void name(std::string_view module, std::string_view qualname);
  void bytes(std::string_view data);
  /// The same for what occurs once, and need not outlive the call.
  void unique_text(std::string_view utf8);
  void unique_bytes(const StoragePtr& data);

  /// A tuple of whatever `members` writes.
  template <class Members>
  void tuple(const Members& members) {
    op(Op::Mark);
    members();
    op(Op::Tuple);
  }

  /// module.qualname(*arguments), with whatever `arguments` writes.
  template <class Arguments>
  void call(std::string_view module, std::string_view qualname, const Arguments& arguments) {
    name(module, qualname);
    tuple(arguments);
    op(Op::Reduce);
  }

  void empty_ordered_dict();

 private:
  /// An index into the pickle's memo, plus one. Zero means not stored yet.
  using Slot = std::uint32_t;
  using NameKey = std::pair<std::string_view, std::string_view>;
  struct NameHash {
    std::size_t operator()(const NameKey& key) const {
      return std::hash<std::string_view>()(key.second);
    }
  };

  /// Whichever form of an instruction has room for `number`, and then that.
  void op_with_number(Op one_byte, Op four_bytes, std::size_t number);
  void text_length(std::uint64_t size);
  /// Long ones must not change for as long as the result of dump() is in use.
  void lasting_bytes(std::string_view data, std::shared_ptr<const void> owner = nullptr);
  bool recall(Slot slot);
  void remember(Slot& slot);
  Slot& slot_of(const Node& node);
  bool settle(const Node& node);

  void big_integer(std::string_view bytes);
  void python2_string(std::string_view bytes);
  void write_tuple(const Items& items);
  void write_set(const Set& set);
  void write_object(const Node& node, const Object& object);
  void append_all(const Items& items);
  void assign_all(const Pairs& pairs);

  std::vector<StoragePtr>
      pieces_;  ///< What comes before `out_`. Long bytes are pieces of their own.
  std::string out_;
  std::size_t instructions_ = 0;
  Slot slots_used_ = 0;
  std::vector<Slot> node_slots_;
  ScratchMap<std::string_view, Slot> text_slots_;
  std::unordered_map<std::string_view, Slot> bytes_slots_;
  std::unordered_map<NameKey, Slot, NameHash> name_slots_;
  int depth_ = 0;
};

}  // namespace tensorkeep
