#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "tensorkeep/storage.hpp"

namespace tensorkeep {

/// Takes one chunk of a storage. Chunks start at multiples of kChunkBytes, and come in any order
/// and on any thread. The bytes are valid during the call.
using ChunkConsumer = std::function<void(std::uint64_t offset, std::span<const std::byte> bytes)>;

/// One whole storage, and where it goes. With no destination it is only verified.
struct Transfer {
  StoragePtr from;
  std::byte* memory = nullptr;
  ChunkConsumer consumer{};
};

/// Carries out all transfers in parallel, in bounded memory, and verifies them. Small neighbours
/// in a file are fetched together. An error's message starts with `describe(index)`.
void run_transfers(std::span<const Transfer> transfers,
                   const std::function<std::string(std::size_t)>& describe);

/// The same for one, which costs next to nothing more than the read if it is small.
void run_transfer(const Transfer& transfer, const std::function<std::string()>& describe);

/// run_transfers(), for a caller that verifies the storages itself.
void move_unverified(std::span<const Transfer> transfers,
                     const std::function<std::string(std::size_t)>& describe);

/// As run_transfers(), but it goes on past damage. Returns what is wrong with each, or nothing.
std::vector<std::string> try_transfers(std::span<const Transfer> transfers);

}  // namespace tensorkeep
