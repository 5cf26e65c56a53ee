#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace tensorkeep {

std::string to_hex(std::string_view bytes);

/// None unless `digits` are pairs of hex digits.
std::optional<std::string> from_hex(std::string_view digits);

}  // namespace tensorkeep
