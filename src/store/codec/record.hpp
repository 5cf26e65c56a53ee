#pragma once

#include <string>
#include <string_view>

#include "store/codec/words.hpp"

// A chunk as a record, by whichever codec suits it. docs/formats/store.md specifies the bytes.
namespace tensorkeep::store {

/// The time that it takes to decode a record, in units of which a dense difference takes this many.
constexpr unsigned kFullEffort = 32;

/// Makes `record` the chunk by itself. It is never longer than the chunk.
void encode_whole(ByteSpan chunk, ElementLayout layout, std::string& record);

/// Makes `record` what turns `base` into `chunk`, and returns its effort. They are equally long.
unsigned encode_difference(ByteSpan chunk, ByteSpan base, ElementLayout layout,
                           std::string& record);

/// These throw CorruptError if the record is malformed.
void decode_whole(std::string_view record, std::span<std::byte> chunk);
void apply_difference(std::string_view record, std::span<std::byte> chunk);

}  // namespace tensorkeep::store
