#include "store/version1/steps.hpp"

#include <cstdlib>

#include <fmt/format.h>

#include "io/checksum.hpp"
#include "io/parallel.hpp"
#include "store/codec/planes.hpp"
#include "store/version1/manifest.hpp"

namespace tensorkeep::store::version1 {
namespace {

/// Null if there is no such file.
SourcePtr open_if_present(const Directory& folder, const std::string& name) {
  try {
    return folder.open(name);
  } catch (const std::filesystem::filesystem_error& error) {
    if (!is_missing(error)) throw;
    return nullptr;
  }
}

Manifest read_manifest(const Directory& steps, const Step& step) {
  const SourcePtr source = open_if_present(steps, manifest_name(step));
  if (!source) throw CorruptError("its manifest is missing");
  return parse_manifest(source->read_string(0, source->size()));
}

/// With just their numbers and ids. A crash could leave a step's old manifest beside the new one.
std::vector<Step> named_steps(const Directory& steps) {
  std::map<std::int64_t, std::uint64_t> newest;
  for (const std::string& name : steps.list()) {
    char* rest = nullptr;
    const std::int64_t number = std::strtoll(name.c_str(), &rest, 10);
    const Step step{number, *rest == '-' ? std::strtoull(rest + 1, nullptr, 10) : 0};
    if (number >= 0 && manifest_name(step) == name)
      newest[number] = std::max(newest[number], step.id);
  }
  std::vector<Step> named;
  for (const auto& [number, sequence] : newest) named.push_back({number, sequence});
  std::ranges::stable_sort(named, {}, &Step::id);
  return named;
}

std::map<std::uint64_t, std::uint64_t> pack_sizes(const Directory& packs) {
  std::map<std::uint64_t, std::uint64_t> sizes;
  for (const std::string& name : packs.list()) {
    const std::uint64_t pack = std::strtoull(name.c_str(), nullptr, 16);
    const auto status = pack_name(pack) == name ? packs.status(name) : std::nullopt;
    if (status) sizes[pack] = status->size;
  }
  return sizes;
}

struct Reader {
  Manifest manifest;
  std::map<std::uint64_t, SourcePtr> packs{};  ///< Null where they are missing.

  void decode(std::size_t key, std::size_t index, std::span<std::byte> out) const {
    const Chunk& chunk = manifest.storages[key].chunks[index];
    if (chunk.base) decode_planes(read(*chunk.base), false, out);
    decode_planes(read(chunk.record), chunk.base.has_value(), out);
  }

  /// Valid until this thread reads another.
  std::string_view read(const Location& location) const {
    const auto fail = [&](std::string_view what) {
      throw CorruptError(fmt::format("packs/{} is {}", pack_name(location.pack), what));
    };
    const SourcePtr& pack = packs.at(location.pack);
    if (!pack) fail("missing");
    if (location.offset + location.size > pack->size()) fail("truncated");
    const std::span bytes(scratch<char, Reader>(location.size), location.size);
    pack->read(location.offset, std::as_writable_bytes(bytes));
    if (crc32(std::as_bytes(bytes)) != location.crc)
      fail(fmt::format("damaged: the record at byte {} fails its checksum", location.offset));
    return {bytes.data(), bytes.size()};
  }
};

}  // namespace

std::string manifest_name(const Step& step) {
  return fmt::format("{:010}-{}.step", step.number, step.id);
}

std::string pack_name(std::uint64_t pack) { return fmt::format("{:016x}.pack", pack); }

std::vector<Step> list_steps(const Directory& steps, const Directory& packs) {
  std::vector<Step> listed = named_steps(steps);
  if (listed.empty()) return listed;
  const std::map<std::uint64_t, std::uint64_t> sizes = pack_sizes(packs);
  parallel_for(listed.size(), worker_count(Access::Latent), [&](std::size_t i, Buffer&) {
    Version1Step& stored = listed[i].version1.emplace();
    try {
      const Manifest manifest = read_manifest(steps, listed[i]);
      listed[i].metrics = manifest.metrics;
      for (const ManifestStorage& storage : manifest.storages) stored.plain_bytes += storage.size;
      for (const Location& location : manifest.locations())
        stored.pack_sizes[location.pack] =
            sizes.contains(location.pack) ? sizes.at(location.pack) : 0;
    } catch (const CorruptError& error) {
      // Its manifest may yet be restored, and may need any of them.
      stored = {.pack_sizes = sizes, .damage = error.description()};
    }
  });
  return listed;
}

OpenStep open_step(const Directory& steps, const Directory& packs, const Step& step) {
  const auto reader = std::make_shared<Reader>(Reader{read_manifest(steps, step)});
  OpenStep opened{{{}, Access::Parallel, std::bind_front(&Reader::decode, reader)}, 0};
  for (const ManifestStorage& storage : reader->manifest.storages)
    opened.value.storages.push_back({.size = storage.size});
  for (const Location& location : reader->manifest.locations()) {
    opened.stored_bytes += location.size;
    if (reader->packs.contains(location.pack)) continue;
    const SourcePtr pack = open_if_present(packs, pack_name(location.pack));
    if (pack) opened.value.access = combine(opened.value.access, pack->access());
    reader->packs[location.pack] = pack;
  }
  return opened;
}

NewValue as_new_value(const Directory& steps, const Directory& packs, const Step& step) {
  return flatten(parse_value(std::make_shared<Chunked>(open_step(steps, packs, step).value)).graph);
}

void remove_freed(const Directory& steps, const Directory& packs, const Index& before,
                  const Index& after) {
  std::set<std::string> manifests;
  std::set<std::uint64_t> unused;
  for (const Step& step : before.steps) {
    if (!step.version1) continue;
    manifests.insert(manifest_name(step));
    for (const auto& [pack, size] : step.version1->pack_sizes) unused.insert(pack);
  }
  for (const Step& step : after.steps) {
    if (!step.version1) continue;
    manifests.erase(manifest_name(step));
    for (const auto& [pack, size] : step.version1->pack_sizes) unused.erase(pack);
  }
  for (const std::string& name : manifests) steps.remove(name);
  for (const std::uint64_t pack : unused) packs.remove(pack_name(pack));
}

}  // namespace tensorkeep::store::version1
