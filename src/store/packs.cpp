#include "store/packs.hpp"

#include <random>

#include <fmt/format.h>

#include "io/checksum.hpp"
#include "io/parallel.hpp"
#include "tensorkeep/io.hpp"

namespace tensorkeep::store {
namespace {

constexpr std::string_view kMagic = "tensorkeep-pack 1\n";

PackId random_id() {
  std::random_device random;
  return PackId{random()} << 32 | random();
}

// Kept between batches, so that its pages are touched once.
std::string& batch_memory() {
  thread_local std::string bytes;
  bytes.clear();
  return bytes;
}

}  // namespace

bool OpenPacks::add(const Folder& folder, PackId pack) {
  if (has(pack)) return true;
  try {
    // Opened by name after it is locked, which shows that it was not removed in between.
    const std::string name = Folder::name_of(pack);
    Pack opened{folder.packs().lock(name, Directory::Locking::Shared), folder.packs().open(name)};
    access_ = combine(access_, opened.source->access());
    packs_.emplace(pack, std::move(opened));
    return true;
  } catch (const std::filesystem::filesystem_error& error) {
    if (!is_missing(error)) throw;
    return false;
  }
}

std::string_view OpenPacks::read(const Location& location) const {
  const auto fail = [&](std::string_view what) {
    throw CorruptError(fmt::format("packs/{:016x}.pack is {}", location.pack, what));
  };
  const auto pack = packs_.find(location.pack);
  if (pack == packs_.end()) fail("missing");
  if (location.offset + location.size > pack->second.source->size()) fail("truncated");
  thread_local Buffer buffer;
  const auto bytes = buffer.take(location.size);
  pack->second.source->read(location.offset, bytes);
  if (crc32(bytes) != location.crc)
    fail(fmt::format("damaged: the record at byte {} fails its checksum", location.offset));
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

ElementLayout OpenPacks::decode(const Location& record, const std::optional<Location>& base,
                                std::span<std::byte> out) const {
  if (base) store::decode(read(*base), false, out);
  return store::decode(read(record), base.has_value(), out);
}

PackWriter::PackWriter(const Folder& folder) : id_(random_id()), size_(kMagic.size()) {
  folder.packs().make();
  sink_ = folder.packs().create(Folder::name_of(id_), Directory::Creation::Replace);
  sink_->write(0, std::as_bytes(std::span(kMagic)));
}

void PackWriter::commit() {
  if (size_ > kMagic.size()) sink_->commit();
}

PackWriter::Batch::Batch(PackWriter& writer) : writer_(writer), bytes_(batch_memory()) {}

void PackWriter::Batch::note(Location& location, std::size_t begin) {
  const auto record = std::string_view(bytes_).substr(begin);
  location = {writer_.id_, begin, static_cast<std::uint32_t>(record.size()), crc32(record)};
  locations_.push_back(&location);
}

void PackWriter::Batch::flush() {
  const std::uint64_t offset = writer_.size_.fetch_add(bytes_.size());
  writer_.sink_->write(offset, std::as_bytes(std::span(bytes_)));
  for (Location* location : std::exchange(locations_, {})) location->offset += offset;
  bytes_.clear();
}

}  // namespace tensorkeep::store
