#include "store/manifest.hpp"

#include <bit>

#include <xxhash.h>

#include "io/checksum.hpp"
#include "io/cursor.hpp"

namespace tensorkeep::store {
namespace {

constexpr std::string_view kMagic = "tensorkeep-step 1\n";

[[noreturn]] void damaged() { throw CorruptError("its manifest is damaged"); }

void put_location(std::string& out, const Location& location) {
  put(out, location.pack);
  put(out, location.offset);
  put(out, location.size);
  put(out, location.crc);
}

Location take_location(Cursor& input) {
  const Location location{input.number<PackId>(), input.number<std::uint64_t>(),
                          input.number<std::uint32_t>(), input.number<std::uint32_t>()};
  if (location.size > 2 * kChunkSize || location.offset > INT64_MAX) damaged();
  return location;
}

Chunk take_chunk(Cursor& input) {
  Chunk chunk{.hash = {input.number<std::uint64_t>(), input.number<std::uint64_t>()},
              .record = take_location(input),
              .versions = input.number<std::uint32_t>()};
  if (chunk.versions > 1) {
    chunk.mean_size = input.number<std::uint32_t>();
    chunk.base = take_location(input);
  }
  return chunk;
}

}  // namespace

Hash hash_of(std::span<const std::byte> bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

std::uint64_t Manifest::logical_bytes() const {
  std::uint64_t bytes = 0;
  for (const StoredStorage& storage : storages) bytes += storage.size;
  return bytes;
}

std::set<Location> Manifest::locations() const {
  std::set<Location> all;
  for (const StoredStorage& storage : storages) {
    for (const Chunk& chunk : storage.chunks) {
      all.insert(all.end(), chunk.record);
      if (chunk.base) all.insert(*chunk.base);
    }
  }
  return all;
}

std::set<PackId> Manifest::packs() const {
  std::set<PackId> all;
  for (const StoredStorage& storage : storages) {
    for (const Chunk& chunk : storage.chunks)
      all.insert({chunk.record.pack, chunk.base.value_or(chunk.record).pack});
  }
  return all;
}

std::string serialize(const Manifest& manifest) {
  std::string out(kMagic);
  put<std::uint64_t>(out, manifest.metrics.size());
  for (const auto& [name, value] : manifest.metrics) {
    put<std::uint64_t>(out, name.size());
    put(out += name, std::bit_cast<std::uint64_t>(value));
  }
  put<std::uint64_t>(out, manifest.storages.size());
  for (const StoredStorage& storage : manifest.storages) {
    put(out, storage.name);
    put(out, storage.size);
    for (const Chunk& chunk : storage.chunks) {
      for (const std::uint64_t half : chunk.hash) put(out, half);
      put_location(out, chunk.record);
      put(out, chunk.versions);
      if (const std::optional<Location> base = chunk.base) {
        put(out, chunk.mean_size);
        put_location(out, *base);
      }
    }
  }
  put(out, crc32(out));
  return out;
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
    StoredStorage& storage = manifest.storages.emplace_back(
        StoredStorage{input.number<std::uint64_t>(), input.number<std::uint64_t>()});
    while (storage.chunks.size() * kChunkSize < storage.size)
      storage.chunks.push_back(take_chunk(input));
  }
  if (manifest.storages.empty()) damaged();
  return manifest;
}

}  // namespace tensorkeep::store
