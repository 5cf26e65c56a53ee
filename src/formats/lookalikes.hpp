#pragma once

#include <string_view>

namespace tensorkeep {

/// Whether a file with this head may be a JSON object, as an index of shards is.
bool starts_as_json(std::string_view head);

/// Throws FormatError, saying what the file is, if it is one of the things that turn up under a
/// checkpoint's name.
void refuse_lookalike(std::string_view head);

/// What the file is, if it is of a known format that we do not read, and else null.
const char* other_format(std::string_view head);

}  // namespace tensorkeep
