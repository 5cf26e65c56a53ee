#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "store/codec/words.hpp"

// Differences between floats of which few have changed, as the gaps between the changes. A small
// update is lost in rounding unless the weight is small too, so the floats are put in classes by
// their old exponent, and each class has its own gaps. Reading takes little more than the changes.
namespace tensorkeep::store {

/// Appends what turns `base` into `chunk`, and returns how many words differ. If those are
/// `too_many`, it does neither. Both are floats, equally long, and aligned as such.
std::optional<std::size_t> encode_sparse(ByteSpan chunk, ByteSpan base, ElementLayout layout,
                                         std::size_t too_many, std::string& out);

/// Turns the base that `chunk` holds into the new content.
void apply_sparse(std::string_view difference, ElementLayout layout, std::span<std::byte> chunk);

}  // namespace tensorkeep::store
