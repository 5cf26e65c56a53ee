#include "store/version1/manifest.hpp"

#include <bit>

#include "io/checksum.hpp"
#include "io/cursor.hpp"

namespace tensorkeep::store::version1 {
namespace {

constexpr std::string_view kMagic = "tensorkeep-step 1\n";

[[noreturn]] void damaged() { throw CorruptError("its manifest is damaged"); }

Location take_location(Cursor& input) {
  const Location location{input.number<std::uint64_t>(), input.number<std::uint64_t>(),
                          input.number<std::uint32_t>(), input.number<std::uint32_t>()};
  if (location.size > 2 * kChunkSize || location.offset > INT64_MAX) damaged();
  return location;
}

Chunk take_chunk(Cursor& input) {
  // What is skipped served only writers.
  input.skip(16);
  Chunk chunk{take_location(input)};
  if (input.number<std::uint32_t>() > 1) {
    input.skip(4);
    chunk.base = take_location(input);
  }
  return chunk;
}

}  // namespace

std::set<Location> Manifest::locations() const {
  std::set<Location> all;
  for (const ManifestStorage& storage : storages) {
    for (const Chunk& chunk : storage.chunks) {
      all.insert(all.end(), chunk.record);
      if (chunk.base) all.insert(*chunk.base);
    }
  }
  return all;
}

Manifest parse_manifest(std::string_view bytes) {
  if (bytes.size() < kMagic.size() + sizeof(std::uint32_t)) damaged();
  const std::string_view body = bytes.substr(0, bytes.size() - sizeof(std::uint32_t));
  if (get<std::uint32_t>(bytes, body.size()) != crc32(body)) damaged();
  if (!body.starts_with(kMagic))
    throw FormatError("a newer tensorkeep wrote it", "Upgrade tensorkeep");

  // No count is believed before its items have been read, so memory follows the file's size.
  const SourcePtr source =
      storage_source(borrow(std::as_bytes(std::span(body).subspan(kMagic.size()))));
  Cursor input(*source);
  Manifest manifest;
  for (auto left = input.number<std::uint64_t>(); left > 0; --left) {
    double& value = manifest.metrics[input.bytes(input.number<std::uint64_t>())];
    value = std::bit_cast<double>(input.number<std::uint64_t>());
  }
  for (auto left = input.number<std::uint64_t>(); left > 0; --left) {
    input.skip(8);
    ManifestStorage& storage = manifest.storages.emplace_back();
    storage.size = input.number<std::uint64_t>();
    while (storage.chunks.size() * kChunkSize < storage.size)
      storage.chunks.push_back(take_chunk(input));
  }
  if (manifest.storages.empty()) damaged();
  return manifest;
}

}  // namespace tensorkeep::store::version1
