#include "formats/pickle/writer.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/depth_guard.hpp"
#include "base/little_endian.hpp"
#include "formats/pickle/latin1.hpp"
#include "formats/pickle/look_ahead.hpp"
#include "formats/pickle/python_types.hpp"
#include "io/memory.hpp"
#include "io/source.hpp"
#include "value/budget.hpp"
#include "value/order.hpp"
#include "value/views.hpp"

namespace tensorkeep {
namespace {

constexpr std::size_t kBatch = 1000;  // Items on the reader's stack at a time, as in Python.

constexpr std::size_t kLongBytes = 4096;  // From here on they are encoded as the file is written.

bool is_ascii(std::string_view bytes) {
  return std::ranges::all_of(bytes, [](char byte) { return (byte & 0x80) == 0; });
}

}  // namespace

StoragePtr PickleWriter::dump(const Node& root) {
  op(Op::Proto);
  put<std::uint8_t>(out_, 2);
  write(root);
  op(Op::Stop);
  check_instruction_count(instructions_);
  pieces_.push_back(own(std::move(out_)));
  return joined(std::move(pieces_));
}

void PickleWriter::write(const Node& node) {
  if (recall(slot_of(node))) return;
  const DepthGuard<UnsavableError> guard(depth_);
  node.visit(Overloaded{
      [&](None) { op(Op::None); },
      [&](bool value) { boolean(value); },
      [&](std::int64_t value) { integer(value); },
      [&](const BigInt& value) { big_integer(value.bytes); },
      [&](double value) {
        op(Op::BinFloat);
        put(out_, __builtin_bswap64(std::bit_cast<std::uint64_t>(value)));
      },
      [&](const Text& value) {
        const bool is_ambiguous = value.python2 && !is_ascii(value.utf8);
        if (!is_ambiguous && value.utf8.size() < kShortString) return text(value.utf8);
        if (is_ambiguous) {
          python2_string(value.utf8);
        } else {
          unique_text(value.utf8);
        }
        remember(slot_of(node));
      },
      [&](const Bytes& value) {
        if (value.is_mutable) {
          call("builtins", "bytearray", [&] { bytes(value.data); });
        } else {
          bytes(value.data);
        }
        if (value.is_mutable || value.data.size() >= kShortString) remember(slot_of(node));
      },
      [&](const Name& value) { name(value.module, value.qualname); },
      [&](const Tuple& value) {
        write_tuple(value.items);
        if (!value.items.empty()) settle(node);
      },
      [&](const Set& value) {
        write_set(value);
        settle(node);
      },
      [&](const List& value) {
        op(Op::EmptyList);
        remember(slot_of(node));
        append_all(value.items);
      },
      [&](const Dict& value) {
        if (value.ordered) {
          empty_ordered_dict();
        } else {
          op(Op::EmptyDict);
        }
        remember(slot_of(node));
        assign_all(value.pairs);
        if (!value.attributes) return;
        write(*value.attributes);
        op(Op::Build);
      },
      [&](const Tensor& value) {
        write_tensor(value);
        settle(node);
      },
      [&](const Object& value) { write_object(node, value); },
  });
}

void PickleWriter::op_with_number(Op one_byte, Op four_bytes, std::size_t number) {
  if (number < 256) {
    op(one_byte);
    put<std::uint8_t>(out_, number);
  } else {
    op(four_bytes);
    put<std::uint32_t>(out_, number);
  }
}

bool PickleWriter::recall(Slot slot) {
  if (slot == 0) return false;
  op_with_number(Op::BinGet, Op::LongBinGet, slot - 1);
  return true;
}

void PickleWriter::remember(Slot& slot) {
  slot = ++slots_used_;
  op_with_number(Op::BinPut, Op::LongBinPut, slot - 1);
}

PickleWriter::Slot& PickleWriter::slot_of(const Node& node) {
  if (node.id() >= node_slots_.size()) node_slots_.resize(2 * std::size_t{node.id()} + 1);
  return node_slots_[node.id()];
}

// For a value that is made from its contents. If they led back to it, it has been made already,
// and that one is used. Returns whether this one is the first.
bool PickleWriter::settle(const Node& node) {
  if (slot_of(node) == 0) {
    remember(slot_of(node));
    return true;
  }
  op(Op::Pop);
  recall(slot_of(node));
  return false;
}

void PickleWriter::integer(std::int64_t value) {
  if (std::in_range<std::uint8_t>(value)) {
    op(Op::BinInt1);
    put(out_, static_cast<std::uint8_t>(value));
  } else if (std::in_range<std::uint16_t>(value)) {
    op(Op::BinInt2);
    put(out_, static_cast<std::uint16_t>(value));
  } else if (std::in_range<std::int32_t>(value)) {
    op(Op::BinInt);
    put(out_, static_cast<std::int32_t>(value));
  } else {
    big_integer({reinterpret_cast<const char*>(&value), sizeof value});
  }
}

void PickleWriter::big_integer(std::string_view bytes) {
  op_with_number(Op::Long1, Op::Long4, bytes.size());
  out_ += bytes;
}

void PickleWriter::integers(const Shape& values) {
  tuple([&] {
    for (const std::int64_t value : values) integer(value);
  });
}

void PickleWriter::text(std::string_view utf8) {
  Slot& slot = text_slots_[utf8];
  if (recall(slot)) return;
  unique_text(utf8);
  remember(slot);
}

void PickleWriter::text_length(std::uint64_t size) {
  // Protocol 2 has no longer form, but Python reads the later one whatever the header says.
  if (std::in_range<std::uint32_t>(size)) {
    op(Op::BinUnicode);
    put<std::uint32_t>(out_, size);
  } else {
    op(Op::BinUnicode8);
    put<std::uint64_t>(out_, size);
  }
}

void PickleWriter::unique_text(std::string_view utf8) {
  text_length(utf8.size());
  out_ += utf8;
}

// It may be text or bytes, and only its reader can tell, so it stays what it was.
void PickleWriter::python2_string(std::string_view bytes) {
  op_with_number(Op::ShortBinString, Op::BinString, bytes.size());
  out_ += bytes;
}

// Long ones that are equal stay apart: NumPy's arrays keep the bytes that they are made from, and
// would come back as one.
void PickleWriter::bytes(std::string_view data) {
  Slot* slot = data.size() < kShortString ? &bytes_slots_[data] : nullptr;
  if (slot && recall(*slot)) return;
  lasting_bytes(data);
  if (slot) remember(*slot);
}

// The length of the text depends on the values, so it is made from a copy that cannot change.
void PickleWriter::unique_bytes(const StoragePtr& data) {
  if (data->size() < kLongBytes) return lasting_bytes(read_verified(data));
  const StoragePtr copy = copy_in_memory(data);
  lasting_bytes({reinterpret_cast<const char*>(copy->data()), copy->size()}, copy);
}

void PickleWriter::lasting_bytes(std::string_view data, std::shared_ptr<const void> owner) {
  call("_codecs", "encode", [&] {
    if (data.size() < kLongBytes) {
      unique_text(latin1_to_utf8(data));
    } else {
      StoragePtr utf8 = latin1_as_utf8(borrow(std::as_bytes(std::span(data)), std::move(owner)));
      text_length(utf8->size());
      pieces_.push_back(own(std::exchange(out_, {})));
      pieces_.push_back(std::move(utf8));
    }
    text("latin1");
  });
}

void PickleWriter::name(std::string_view module, std::string_view qualname) {
  Slot& slot = name_slots_[{module, qualname}];
  if (recall(slot)) return;
  check_name_length(module, qualname);
  const DepthGuard<UnsavableError> guard(depth_);
  if (const std::size_t dot = qualname.rfind('.'); dot != std::string_view::npos) {
    call("builtins", "getattr", [&] {
      name(module, qualname.substr(0, dot));
      text(qualname.substr(dot + 1));
    });
  } else if (module.find('\n') != std::string_view::npos ||
             qualname.find('\n') != std::string_view::npos) {
    // The rest of the name would be read as opcodes.
    throw UnsavableError("a class or function has a line break in its name");
  } else {
    op(Op::Global);
    out_ += module == "builtins" ? "__builtin__" : module;
    out_ += '\n';
    out_ += qualname;
    out_ += '\n';
  }
  remember(slot);
}

void PickleWriter::empty_ordered_dict() {
  name("collections", "OrderedDict");
  op(Op::EmptyTuple);
  op(Op::Reduce);
}

void PickleWriter::write_tuple(const Items& items) {
  if (items.empty()) return op(Op::EmptyTuple);
  tuple([&] {
    for (const Node* item : items) write(*item);
  });
}

void PickleWriter::write_set(const Set& set) {
  call("builtins", set.frozen ? "frozenset" : "set", [&] {
    op(Op::EmptyList);
    append_all(sorted_by_content(set.items));
  });
}

void PickleWriter::write_object(const Node& node, const Object& object) {
  write(*object.callee);
  write_tuple(object.arguments());
  if (object.kwargs) write(*object.kwargs);
  if (object.construction == Construction::Call) {
    op(Op::Reduce);
  } else {
    op(object.kwargs ? Op::NewObjEx : Op::NewObj);
  }
  if (!settle(node)) return;
  append_all(object.items);
  assign_all(object.pairs);
  if (!object.state) return;
  if (object.state_setter) {
    write(*object.state_setter);
    write(node);
    write(*object.state);
    for (const Op code : {Op::Tuple2, Op::Reduce, Op::Pop}) op(code);
  } else {
    write(*object.state);
    op(Op::Build);
  }
}

void PickleWriter::append_all(const Items& items) {
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (i % kBatch == 0) op(Op::Mark);
    write(*items[i]);
    if ((i + 1) % kBatch == 0 || i + 1 == items.size()) op(Op::Appends);
  }
}

void PickleWriter::assign_all(const Pairs& pairs) {
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    if (i % kBatch == 0) op(Op::Mark);
    write(*pairs[i].first);
    write(*pairs[i].second);
    if ((i + 1) % kBatch == 0 || i + 1 == pairs.size()) op(Op::SetItems);
  }
}

}  // namespace tensorkeep
