#pragma once

#include <functional>
#include <memory>

#include "store/table.hpp"
#include "tensorkeep/file.hpp"

// From chunks to a value, for either version of the store.
namespace tensorkeep::store {

/// The storages of one value, whose last is its pickle.
struct Chunked {
  std::vector<StorageInfo> storages;
  Access access;
  /// Fills `out` with one chunk of a storage. Any number of threads may call it.
  std::function<void(std::size_t key, std::size_t index, std::span<std::byte> out)> decode;
};

/// It decodes on demand.
StoragePtr open_storage(const std::shared_ptr<const Chunked>& value, std::size_t key);

/// Reads the pickle alone.
File parse_value(const std::shared_ptr<const Chunked>& value);

}  // namespace tensorkeep::store
