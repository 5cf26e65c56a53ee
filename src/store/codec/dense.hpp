#pragma once

#include <string>
#include <string_view>

#include "store/codec/words.hpp"

// Differences between floats of which many have changed. A weight moves by about the same amount
// whatever its size, so the old exponent says how many units in the last place to expect. Each
// exponent has its own frequencies, and an rANS coder spends fractions of a bit by them.
namespace tensorkeep::store {

/// Appends what turns `base` into `chunk`. They are floats, equally long, and aligned as such.
void encode_dense(ByteSpan chunk, ByteSpan base, ElementLayout layout, std::string& out);

/// Turns the base that `chunk` holds into the new content.
void apply_dense(std::string_view difference, ElementLayout layout, std::span<std::byte> chunk);

}  // namespace tensorkeep::store
