#include "formats/pickle/look_ahead.hpp"

#include <fmt/format.h>

#include "base/limits.hpp"
#include "formats/pickle/opcodes.hpp"
#include "tensorkeep/error.hpp"

namespace tensorkeep {
namespace {

Op next_op(Cursor& input) { return static_cast<Op>(input.number<std::uint8_t>()); }

/// Returns false at the end of the pickle.
bool skip_operands(Op op, Cursor& input) {
  switch (op) {
    case Op::Stop: return false;
    case Op::BinInt1:
    case Op::BinGet:
    case Op::BinPut:
    case Op::Proto: input.skip(1); break;
    case Op::BinInt2: input.skip(2); break;
    case Op::BinInt:
    case Op::LongBinGet:
    case Op::LongBinPut: input.skip(4); break;
    case Op::BinFloat:
    case Op::Frame: input.skip(8); break;
    case Op::Long1:
    case Op::ShortBinString:
    case Op::ShortBinUnicode:
    case Op::ShortBinBytes: input.skip(input.number<std::uint8_t>()); break;
    case Op::Long4:
    case Op::BinString:
    case Op::BinUnicode:
    case Op::BinBytes: input.skip(input.number<std::uint32_t>()); break;
    case Op::BinUnicode8:
    case Op::BinBytes8:
    case Op::ByteArray8: input.skip(input.number<std::uint64_t>()); break;
    case Op::Global:
    case Op::Inst: input.line(); [[fallthrough]];
    case Op::Int:
    case Op::Long:
    case Op::Float:
    case Op::String:
    case Op::Unicode:
    case Op::PersId:
    case Op::Get:
    case Op::Put: input.line(); break;
    default: break;
  }
  return true;
}

}  // namespace

void check_instruction_count(std::size_t count) {
  if (count <= limits::kInstructions) return;
  throw FormatError(fmt::format("the pickle has more than {} instructions, which is past the limit",
                                limits::kInstructions));
}

void check_pickle_length(Cursor input) {
  if (input.remaining() <= limits::kInstructions) return;
  try {
    for (std::size_t count = 1; skip_operands(next_op(input), input); ++count)
      check_instruction_count(count);
  } catch (const CorruptError&) {
    return;
  }
}

std::optional<std::vector<bool>> find_recalled(Cursor input) {
  std::vector<bool> is_recalled;
  try {
    for (std::size_t count = 1;; ++count) {
      check_instruction_count(count);
      const Op op = next_op(input);
      if (op == Op::Get) return std::nullopt;
      if (op != Op::BinGet && op != Op::LongBinGet) {
        if (!skip_operands(op, input)) return is_recalled;
        continue;
      }
      const std::size_t index =
          op == Op::BinGet ? input.number<std::uint8_t>() : input.number<std::uint32_t>();
      if (index > input.position() + UINT8_MAX) return std::nullopt;
      if (index >= is_recalled.size()) is_recalled.resize(2 * index + 1);
      is_recalled[index] = true;
    }
  } catch (const CorruptError&) {
    return std::nullopt;
  }
}

}  // namespace tensorkeep
