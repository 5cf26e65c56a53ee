#include "formats/zip/reader.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "base/limits.hpp"
#include "base/little_endian.hpp"
#include "formats/zip/layout.hpp"
#include "io/source_storage.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep {
namespace {

using zip::refuse_directory;

// Takes one entry off the front of the directory.
ZipReader::Record take_entry(std::string_view& rest) {
  if (!rest.starts_with(zip::kEntrySignature)) refuse_directory("an entry is missing");
  const std::size_t name_size = get<std::uint16_t>(rest, 28);
  const std::size_t extra_size = get<std::uint16_t>(rest, 30);
  const std::size_t total =
      zip::kEntryBytes + name_size + extra_size + get<std::uint16_t>(rest, 32);
  if (total > rest.size()) refuse_directory("an entry runs past its end");
  ZipReader::Record record{.name = std::string(rest.substr(zip::kEntryBytes, name_size)),
                           .header_offset = get<std::uint32_t>(rest, 42),
                           .stored_size = get<std::uint32_t>(rest, 20),
                           .size = get<std::uint32_t>(rest, 24),
                           .crc = get<std::uint32_t>(rest, 16),
                           .method = get<std::uint16_t>(rest, 10),
                           .flags = get<std::uint16_t>(rest, 8)};
  apply_zip64_field(rest.substr(zip::kEntryBytes + name_size, extra_size), record);
  rest.remove_prefix(total);
  return record;
}

void check_readable(const ZipReader::Record& record) {
  constexpr std::uint64_t kBestDeflateRatio = 1032;
  if ((record.flags & zip::kEncrypted) != 0) {
    throw FormatError(fmt::format("record {} is encrypted", in_quotes(record.name)));
  }
  if (record.method != zip::kStored && record.method != zip::kDeflated) {
    throw FormatError(
        fmt::format("record {} uses zip compression method {}, and only deflate is supported",
                    in_quotes(record.name), record.method),
        "Unpack it and zip it again");
  }
  if (record.method == zip::kStored ? record.size != record.stored_size
                                    : record.size / kBestDeflateRatio > record.stored_size) {
    refuse_directory(fmt::format("the sizes of record {} disagree", in_quotes(record.name)));
  }
}

}  // namespace

void apply_zip64_field(std::string_view extra, ZipReader::Record& record) {
  while (extra.size() >= 4) {
    const std::string_view body = extra.substr(4, get<std::uint16_t>(extra, 2));
    if (get<std::uint16_t>(extra, 0) == zip::kZip64Field) {
      std::size_t at = 0;
      for (std::uint64_t* field : {&record.size, &record.stored_size, &record.header_offset}) {
        if (*field == zip::kSeeZip64) *field = get<std::uint64_t>(body, std::exchange(at, at + 8));
      }
      return;
    }
    extra.remove_prefix(4 + body.size());
  }
}

bool ZipReader::Record::is_readable() const {
  return (flags & zip::kEncrypted) == 0 && (method == zip::kStored || method == zip::kDeflated);
}

ZipReader::ZipReader(SourcePtr source, bool verify) : source_(std::move(source)), verify_(verify) {
  read_directory();
  index_records();
  check_layout();
}

ZipReader::ZipReader(SourcePtr source, std::vector<Record> records)
    : source_(std::move(source)), verify_(true), records_(std::move(records)) {
  end_.zip_size = source_->size();
  index_records();
}

void ZipReader::read_directory() {
  end_ = zip::find_end(*source_);
  const std::string entries = source_->read_string(end_.directory_offset, end_.directory_size);
  records_.reserve(std::min<std::uint64_t>(end_.entries, entries.size() / zip::kEntryBytes));
  for (std::string_view rest = entries; !rest.empty();) {
    const std::size_t offset = entries.size() - rest.size();
    records_.emplace_back(take_entry(rest)).entry_offset = offset;
  }
  if (records_.size() != end_.entries) refuse_directory("it has the wrong number of entries");
}

void ZipReader::index_records() {
  if (!std::ranges::is_sorted(records_, {}, &Record::header_offset))
    std::ranges::sort(records_, {}, &Record::header_offset);
  has_checksums_ = std::ranges::any_of(records_, [](const Record& record) { return record.crc; });
  opened_.resize(records_.size());
  index_.reserve(records_.size());
  for (std::size_t i = 0; i < records_.size(); ++i) {
    if (!index_.try_emplace(records_[i].name, i).second) {
      refuse_directory(fmt::format("it lists {} twice", in_quotes(records_[i].name)));
    }
    data_offsets_.push_back(records_[i].data_offset);
  }
}

std::uint64_t ZipReader::end_of_space(std::size_t index) const {
  return index + 1 < records_.size() ? records_[index + 1].header_offset : end_.directory_offset;
}

// Records that overlap could make a small file claim any amount of memory.
void ZipReader::check_layout() const {
  for (std::size_t i = 0; i < records_.size(); ++i) {
    const Record& record = records_[i];
    const std::uint64_t end = end_of_space(i);
    const std::uint64_t header = zip::kLocalBytes + record.name.size();
    if (end < record.header_offset || end - record.header_offset < header ||
        end - record.header_offset - header < record.stored_size) {
      refuse_directory(fmt::format("record {} does not fit in its place", in_quotes(record.name)));
    }
  }
}

const ZipReader::Record* ZipReader::find(std::string_view name) const {
  const auto entry = index_.find(name);
  return entry == index_.end() ? nullptr : &records_[entry->second];
}

// Only a record's local header says where its data starts. The headers of small records are read
// in one request, a run of records at a time.
std::uint64_t ZipReader::locate(std::size_t index) const {
  constexpr std::uint64_t kSmallRecord = std::uint64_t{16} << 10;
  constexpr std::uint64_t kLongestRun = std::uint64_t{256} << 10;
  {
    const std::scoped_lock lock(mutex_);
    if (data_offsets_[index] != 0) return data_offsets_[index];
  }
  const std::uint64_t begin = records_[index].header_offset;
  std::size_t last = index;
  while (last + 1 < records_.size() && end_of_space(last) - begin < kLongestRun &&
         end_of_space(last) - records_[last].header_offset < kSmallRecord) {
    ++last;
  }
  const std::string bytes = source_->read_string(
      begin, records_[last].header_offset - begin + zip::kLocalBytes + records_[last].name.size());

  const std::scoped_lock lock(mutex_);
  for (std::size_t i = index; i <= last; ++i) {
    const Record& record = records_[i];
    const auto header = std::string_view(bytes).substr(record.header_offset - begin);
    const std::uint64_t offset = record.header_offset + zip::kLocalBytes + record.name.size() +
                                 get<std::uint16_t>(header, 28);
    if (header.starts_with(zip::kLocalSignature) &&
        get<std::uint16_t>(header, 26) == record.name.size() &&
        header.substr(zip::kLocalBytes).starts_with(record.name) &&
        offset + record.stored_size <= end_of_space(i)) {
      data_offsets_[i] = offset;
    }
  }
  if (data_offsets_[index] == 0) {
    throw CorruptError(
        fmt::format("the header of record {} is damaged", in_quotes(records_[index].name)),
        Remedy::Action::Salvage);
  }
  return data_offsets_[index];
}

void ZipReader::use_block_checksums(std::unordered_map<std::string, Checksums> by_name) {
  block_checksums_ = std::move(by_name);
}

std::optional<Checksums> ZipReader::checksums_of(const Record& record) const {
  if (!verify_ || !has_checksums_ || record.size == 0 || record.is_cut) return std::nullopt;
  if (const auto entry = block_checksums_.find(record.name); entry != block_checksums_.end()) {
    const Checksums& listed = entry->second;
    if (listed.blocks.size() == listed.block_count(record.size) &&
        listed.whole(record.size) == record.crc) {
      return listed;
    }
  }
  return Checksums{record.size, {record.crc}};
}

StoragePtr ZipReader::open(const Record& record) const {
  check_readable(record);
  const auto index = static_cast<std::size_t>(&record - records_.data());
  opened_[index] = true;
  SourceStorage::Locator locator = [zip = shared_from_this(), index] { return zip->locate(index); };
  const auto label = [&record] { return "record " + record.name; };
  SourcePtr source = source_;
  if (record.method == zip::kDeflated) {
    source =
        inflate(std::make_shared<SourceStorage>(source_, locator, record.stored_size), record.size);
    locator = [] { return 0; };  // The source keeps this reader, and so the record.
  }
  return std::make_shared<SourceStorage>(std::move(source), std::move(locator), record.size,
                                         checksums_of(record), label);
}

std::vector<const ZipReader::Record*> ZipReader::unopened() const {
  std::vector<const Record*> records;
  for (std::size_t i = 0; i < records_.size(); ++i) {
    if (!opened_[i]) records.push_back(&records_[i]);
  }
  return records;
}

StoragePtr ZipReader::open_to_parse(const Record& record) const {
  StoragePtr content = open(record);
  check_record_size(record.name, record.size, record.stored_size);
  return content;
}

std::string ZipReader::read(const Record& record) const {
  return read_verified(open_to_parse(record));
}

void check_record_size(std::string_view name, std::uint64_t size, std::uint64_t stored_size) {
  if (size <= limits::kRecordBytes &&
      size <= limits::kInflation * stored_size + limits::kInflationSlack) {
    return;
  }
  throw FormatError(
      fmt::format("record {} takes {} in memory and {} in the file, which is past the limit",
                  in_quotes(name), human_bytes(size), human_bytes(stored_size)));
}

}  // namespace tensorkeep
