#include "tensorkeep/store.hpp"

#include <unistd.h>

#include <fstream>

#include "base/little_endian.hpp"
#include "io/checksum.hpp"
#include "store/codec/planes.hpp"
#include "support.hpp"

namespace tensorkeep::fuzz {
namespace {

namespace fs = std::filesystem;

struct ScratchStore {
  fs::path path = fs::temp_directory_path() / ("tensorkeep-fuzz-" + std::to_string(::getpid()));

  ScratchStore() { fs::copy(STORE_FIXTURE, path, fs::copy_options::recursive); }
  ~ScratchStore() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
};

/// As a new step of a real store, with its checksum made right.
void as_manifest(std::string_view input) {
  static const ScratchStore kScratch;
  std::string bytes(input.substr(0, input.size() - 4));
  put(bytes, crc32(bytes));
  const fs::path manifest = kScratch.path / "steps" / "0000000009-9.step";
  fs::remove(manifest);
  std::ofstream(manifest, std::ios::binary) << bytes;
  Store store(kScratch.path);
  attempt([&] { store.log(); });
  attempt([&] { load(store.load()); });
  attempt([&] { store.prune({.keep_last = 1}, true); });
}

/// As the size of a chunk and a record, and then as a chunk to encode.
void as_record(std::string_view input) {
  std::vector<std::byte> chunk(get<std::uint16_t>(input, 0));
  for (const bool is_difference : {false, true})
    attempt([&] { store::decode(input.substr(2), is_difference, chunk); });

  const auto content = std::as_bytes(std::span(input));
  chunk.assign(content.rbegin(), content.rend());
  const bool is_difference = (input[0] & 1) != 0;
  std::string record;
  store::encode(content, is_difference ? chunk : std::span<std::byte>(),
                store::element_layout_of(
                    all_dtypes()[static_cast<std::uint8_t>(input[1]) % all_dtypes().size()].dtype),
                record);
  store::decode(record, is_difference, chunk);
  require(std::ranges::equal(chunk, content));
}

}  // namespace

void run(std::string_view input) {
  if (input.starts_with("tensorkeep")) {
    as_manifest(input);
  } else if (input.size() >= 4) {
    as_record(input);
  }
}

}  // namespace tensorkeep::fuzz
