#include "store/table.hpp"

#include <utility>

namespace tensorkeep::store {
namespace {

constexpr const char* kWhat = "a pack's table";

// Records mostly follow one another, so a reference is the distance from the last one to its pack.
// A pack is named in full where it first appears, and then by its rank.
class RefWriter {
 public:
  void put(std::string& out, const RecordRef& ref) {
    const auto [pack, is_new] = packs_.try_emplace(ref.pack, Seen{packs_.size(), 0});
    put_number(out, pack->second.rank);
    if (is_new) put_pack_id(out, ref.pack);
    put_number(out, ref.number - std::exchange(pack->second.last, ref.number));
  }

 private:
  struct Seen {
    std::size_t rank;
    std::uint32_t last;
  };
  std::map<PackId, Seen> packs_;
};

class RefReader {
 public:
  RecordRef take(FieldReader& input) {
    const std::size_t rank = input.number(last_.size());
    if (rank == last_.size()) last_.push_back({take_pack_id(input)});
    last_[rank].number += input.number(UINT32_MAX);
    return last_[rank];
  }

 private:
  std::vector<RecordRef> last_;
};

void put_record(std::string& out, const Record& record, RefWriter& refs) {
  for (const std::uint64_t half : record.hash) put(out, half);
  put_number(out, record.size);
  put_number(out, record.effort);
  if (!record.base) return;
  refs.put(out, *record.base);
  const Trend& trend = record.trend;
  for (const auto field : {trend.versions, trend.mean_size, trend.step_size, trend.step_effort})
    put_number(out, field);
}

Record take_record(FieldReader& input, RefReader& refs) {
  Record record{.hash = {input.fixed<std::uint64_t>(), input.fixed<std::uint64_t>()}};
  record.size = input.number(kChunkSize);
  record.effort = input.number(UINT8_MAX);
  Trend& trend = record.trend;
  trend.mean_size = record.size;
  if (record.effort == 0) return record;
  record.base = refs.take(input);
  for (auto* field : {&trend.versions, &trend.mean_size, &trend.step_size, &trend.step_effort})
    *field = input.number(INT32_MAX);
  return record;
}

void put_storage(std::string& out, const StoredStorage& storage, RefWriter& refs) {
  put(out, storage.name);
  put_number(out, storage.size);
  put(out, storage.layout.width);
  put(out, storage.layout.exponent_bits);
  put_number(out, storage.rounding_of ? *storage.rounding_of + 1 : 0);
  for (const RecordRef& chunk : storage.chunks) refs.put(out, chunk);
}

StoredStorage take_storage(FieldReader& input, RefReader& refs) {
  StoredStorage storage{{.name = input.fixed<std::uint64_t>(),
                         .size = input.number(INT64_MAX / 2),
                         .layout = {input.fixed<std::uint8_t>(), input.fixed<std::uint8_t>()}}};
  input.require(storage.layout.is_valid());
  if (const std::size_t key = input.number(); key > 0) storage.rounding_of = key - 1;
  while (storage.chunks.size() < storage.chunk_count()) storage.chunks.push_back(refs.take(input));
  return storage;
}

}  // namespace

std::string serialize(const Table& table) {
  std::string out;
  RefWriter refs;
  put_number(out, table.records.size());
  for (const Record& record : table.records) put_record(out, record, refs);
  put_number(out, table.storages.size());
  for (const StoredStorage& storage : table.storages) put_storage(out, storage, refs);
  return compress_fields(out);
}

Table parse_table(std::string_view bytes, std::uint64_t records_size) {
  const std::string fields = expand_fields(bytes, kWhat);
  FieldReader input(fields, kWhat);
  RefReader refs;
  Table table;
  std::uint64_t offset = 0;
  for (std::size_t left = input.count(); left > 0; --left) {
    Record& record = table.records.emplace_back(take_record(input, refs));
    record.offset = std::exchange(offset, offset + record.size);
  }
  for (std::size_t left = input.count(); left > 0; --left)
    table.storages.push_back(take_storage(input, refs));
  input.require(offset == records_size && !table.storages.empty());
  for (const StoredStorage& storage : table.storages) {
    if (!storage.rounding_of) continue;
    input.require(*storage.rounding_of < table.storages.size() && storage.size % 2 == 0);
    const StoredStorage& exact = table.storages[*storage.rounding_of];
    input.require(!exact.rounding_of && exact.size == 2 * storage.size);
  }
  return table;
}

}  // namespace tensorkeep::store
