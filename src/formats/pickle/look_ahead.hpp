#pragma once

#include <optional>
#include <vector>

#include "io/cursor.hpp"

namespace tensorkeep {

/// Throws FormatError if a pickle of so many instructions is past the limit.
void check_instruction_count(std::size_t count);

/// Throws FormatError if the pickle at `input` has more instructions than the limit. It builds
/// nothing, so the refusal takes little time and memory. Damage is left for the parser to report.
void check_pickle_length(Cursor input);

/// Which entries of the memo the rest of the pickle recalls. None if it is damaged, or of protocol
/// 0.
std::optional<std::vector<bool>> find_recalled(Cursor input);

}  // namespace tensorkeep
