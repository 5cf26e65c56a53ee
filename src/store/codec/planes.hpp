#pragma once

#include <span>
#include <string>
#include <string_view>

#include "store/codec/words.hpp"

// A chunk of any numbers, split into byte planes, each entropy-coded if that pays. These are all
// the records of version 1.
namespace tensorkeep::store {

/// The size that encode_planes() would come to, by a sample.
std::size_t estimate_planes(ByteSpan chunk, ByteSpan base, ElementLayout layout);

/// Appends the record to `out`. Unless `base` is empty, it holds the difference from that, which
/// must be as long as the chunk.
void encode_planes(ByteSpan chunk, ByteSpan base, ElementLayout layout, std::string& out);

/// Fills `chunk`, which must hold the base already if the record is a difference. Throws
/// CorruptError if the record is malformed, or not the kind expected.
void decode_planes(std::string_view record, bool is_difference, std::span<std::byte> chunk);

}  // namespace tensorkeep::store
