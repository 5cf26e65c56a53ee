#pragma once

#include <cstddef>
#include <cstdint>

// What tensorkeep refuses to go past, in a load and so also in a save. docs/reference.md lists
// these for users.
namespace tensorkeep::limits {

/// Levels of containers and objects. Python's own pickler stops near 1,000.
constexpr int kDepth = 2000;
/// Dimensions of one tensor.
constexpr std::size_t kRank = 64;
/// Bytes in the name of a class or function.
constexpr std::size_t kNameBytes = 4096;
/// Bytes in the name of a device.
constexpr std::size_t kDeviceBytes = 64;
/// Digits of an integer that protocols 0 and 1 spell in decimal.
constexpr std::size_t kDecimalDigits = 10'000;
/// Bytes in the header of a safetensors file, as in that library, or in an index of shards.
constexpr std::size_t kHeaderBytes = 100'000'000;
/// Bytes in the .metadata of a distributed checkpoint.
constexpr std::size_t kCatalogBytes = std::size_t{1} << 30;
/// Tensors that are read element by element may describe this many times their storages' bytes,
constexpr int kExpansion = 1024;
/// and this many more.
constexpr std::uint64_t kExpansionSlack = std::uint64_t{16} << 30;
/// Instructions in one pickle. A value takes one or two.
constexpr std::size_t kInstructions = 100'000'000;
/// Bytes in a record that is parsed in memory, such as a torch file's pickle.
constexpr std::uint64_t kRecordBytes = std::uint64_t{4} << 30;
/// Such a record may inflate to this many times its size,
constexpr std::uint64_t kInflation = 100;
/// and this many bytes more.
constexpr std::uint64_t kInflationSlack = std::uint64_t{128} << 20;
/// Values in one dict key or set member, a shared value counting each time it occurs.
constexpr std::size_t kKeyNodes = 10'000;
/// What sharing expands to in one pass over a value, a Budget, may be this many times its size,
constexpr std::uint64_t kBudgetFactor = 128;
/// and this many bytes more.
constexpr std::uint64_t kBudgetSlack = std::uint64_t{256} << 20;

}  // namespace tensorkeep::limits
