#pragma once

#include <string>

#include "tensorkeep/io.hpp"

// Sources that only the library itself needs.
namespace tensorkeep {

/// All of a storage, verified.
std::string read_verified(const StoragePtr& storage);

/// The `size` bytes that a raw deflate stream expands to.
SourcePtr inflate(StoragePtr deflated, std::uint64_t size);

/// What a gzip file expands to, verified, in a temporary file.
SourcePtr gunzip(const SourcePtr& gzipped);

/// Up to `count` bytes of the start of that, or none if it is damaged.
std::string gunzip_head(const SourcePtr& gzipped, std::size_t count);

/// Source::require(), for the tensor data of a file that could be salvaged without it.
void require_data(const Source& source, std::uint64_t offset, std::uint64_t count);

}  // namespace tensorkeep
