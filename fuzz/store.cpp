#include "tensorkeep/store.hpp"

#include <unistd.h>

#include <fstream>

#include "io/checksum.hpp"
#include "store/codec/record.hpp"
#include "store/folder.hpp"
#include "store/pack.hpp"
#include "support.hpp"

// Checksums and compression would hide nearly every change from the parsers, so an input is a list
// of edits to the plain fields of one part of a real store. Its first byte says which part.
namespace tensorkeep::fuzz {
namespace {

namespace fs = std::filesystem;

/// An edit is a place, how many bytes go there and how many come, and those.
std::string edited(std::string bytes, std::string_view edits) {
  while (edits.size() >= 3) {
    const std::size_t place = get<std::uint16_t>(edits, 0) % (bytes.size() + 1);
    const std::string_view added = edits.substr(3, edits[2] & 7);
    bytes.replace(place, edits[2] >> 3 & 7, added);
    edits.remove_prefix(3 + added.size());
  }
  return bytes;
}

std::string edited_frame(std::string_view frame, std::string_view edits) {
  return store::compress_fields(edited(store::expand_fields(frame, "it"), edits));
}

struct ScratchStore {
  explicit ScratchStore(const std::string& fixture)
      : path(fs::temp_directory_path() /
             ("tensorkeep-fuzz-" + fixture + "-" + std::to_string(::getpid()))) {
    fs::copy(fs::path(FIXTURES) / fixture, path, fs::copy_options::recursive);
  }
  ~ScratchStore() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  void put(const fs::path& name, std::string_view bytes) const {
    fs::remove(path / name);
    std::ofstream(path / name, std::ios::binary) << bytes;
  }

  void put_protected(const fs::path& name, std::string_view content, std::uint32_t seed) const {
    std::string sectors;
    store::protect(content, 0, seed, sectors);
    put(name, sectors);
  }

  void use() const {
    Store store(path);
    attempt([&] { store.log(); });
    try {
      attempt([&] { load(store.load()); });
    } catch (const PathError& error) {
      require(is_missing(error));  // It has no steps.
    }
    attempt([&] { store.prune({.keep_last = 1}, true); });
  }

  fs::path path;
};

/// A store of version 2, and a new index for it.
struct Version2 {
  ScratchStore scratch{"store-v2"};
  store::Folder folder{local_directory(scratch.path)};
  store::Index index = *folder.read();
  std::uint64_t next = index.sequence + 1;

  void use_with_index(std::string_view content) const {
    scratch.put_protected("steps" / fs::path(store::Folder::index_name(next)), content, next);
    scratch.use();
  }
};

const Version2& version2() {
  static const Version2 kStore;
  return kStore;
}

void as_manifest_of_version1(std::string_view input) {
  static const ScratchStore kScratch("store-v1");
  std::string bytes(input.substr(0, input.size() - 4));
  put(bytes, crc32(bytes));
  kScratch.put("steps/0000000009-9.step", bytes);
  kScratch.use();
}

void as_index(std::string_view edits) {
  store::Index index = version2().index;
  index.sequence = version2().next;
  const std::string bytes = serialize(index);
  const std::size_t frame = bytes.find('\n') + 1;
  version2().use_with_index(bytes.substr(0, frame) + edited_frame(bytes.substr(frame), edits));
}

/// That of the latest step.
void as_table(std::string_view edits) {
  const Version2& real = version2();
  store::Index index = real.index;
  index.sequence = real.next;
  const store::PackId id = index.steps.back().parts.front().pack;
  store::PackInfo& info = index.packs.at(id);
  const fs::path name = "packs" / fs::path(store::piece_name(id, 0));
  std::string whole;
  store::open_content(id, info, store::pieces_in(real.folder.packs(), id))
      .read(0, info.size, whole);
  const std::string changed =
      whole.substr(0, info.records_size) + edited_frame(whole.substr(info.records_size), edits);
  info.size = changed.size();
  real.scratch.put_protected(name, changed, id.nonce);
  real.use_with_index(serialize(index));
  real.scratch.put_protected(name, whole, id.nonce);
}

/// As a dtype, changes to make to a chunk, and edits to its records.
void as_changes(std::string_view input) {
  const auto layout = store::element_layout_of(
      all_dtypes()[static_cast<std::uint8_t>(input[0]) % all_dtypes().size()].dtype);
  const auto bytes = std::as_bytes(std::span(input));
  std::vector<std::byte> base(get<std::uint16_t>(input, 1));
  for (std::size_t i = 0; i < base.size(); ++i) base[i] = bytes[i % bytes.size()];
  std::vector<std::byte> chunk = base;
  const std::size_t stride = static_cast<std::uint8_t>(input[3]) + 1;
  for (std::size_t i = 0; i < chunk.size(); i += stride)
    chunk[i] ^= bytes[i / stride % bytes.size()];
  if (chunk.empty()) return;
  std::string record;
  store::encode_difference(chunk, base, layout, record);
  store::apply_difference(record, base);
  require(base == chunk);
  attempt([&] { store::apply_difference(edited(record, input.substr(4, 24)), base); });
  store::encode_whole(chunk, layout, record);
  std::ranges::fill(base, std::byte{0});
  store::decode_whole(record, base);
  require(base == chunk);
  attempt([&] { store::decode_whole(edited(record, input.substr(4, 24)), base); });
}

/// As damage to a file: where, and how much. It reads right, or says that it cannot.
void as_damage(std::string_view input) {
  std::string content;
  while (content.size() < 5 * store::kSectorBytes) content += input;
  std::string sectors;
  store::protect(content, 0, 0, sectors);
  for (std::size_t at = 0; at + 3 <= std::min<std::size_t>(input.size(), 12); at += 3)
    sectors[get<std::uint16_t>(input, at) % sectors.size()] = input[at + 2];
  sectors.resize(sectors.size() - std::min(sectors.size(), input.size()));
  const auto file = store::ProtectedFile::measured(storage_source(own(sectors)), 0);
  std::string read;
  require(file.size() == 0 || !file.read(0, file.size(), read) || read == content);
}

}  // namespace

void run(std::string_view input) {
  if (input.size() < 5) return;
  switch (input[0]) {
    case 't': return as_manifest_of_version1(input);
    case 'I': return as_index(input.substr(1));
    case 'T': return as_table(input.substr(1));
    case 'D': return as_damage(input.substr(1));
    default: return as_changes(input.substr(1));
  }
}

}  // namespace tensorkeep::fuzz
