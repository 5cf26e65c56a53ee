#pragma once

#include <string>

#include "tensorkeep/io.hpp"

// Sources that only the library itself needs.
namespace tensorkeep {

/// All of a storage, verified.
std::string read_verified(const StoragePtr& storage);

/// The `size` bytes that a raw deflate stream expands to.
SourcePtr inflate(StoragePtr deflated, std::uint64_t size);

}  // namespace tensorkeep
