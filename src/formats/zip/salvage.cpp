#include <algorithm>
#include <map>

#include "base/little_endian.hpp"
#include "formats/zip/layout.hpp"
#include "formats/zip/reader.hpp"
#include "io/mover.hpp"
#include "io/parallel.hpp"

// A zip describes each record twice: around its data, and in the directory at the end. A salvage
// goes by the first, and takes from the second whatever of it is left and proves right.
//
// torch gives a record's size only after its data, in a descriptor. That is known from a chance
// signature in the data by its size, which leads back to where the data starts.

namespace tensorkeep {
namespace {

using Record = ZipReader::Record;

using zip::kHasDescriptor;
using zip::kLongDescriptor;
using zip::kShortDescriptor;

struct Descriptor {
  std::uint32_t crc;
  std::uint64_t stored_size;
  std::uint64_t size;
};

/// All that looks like a header or a descriptor.
class Signatures {
 public:
  explicit Signatures(const Source& source) {
    for (std::uint64_t begin = 0; begin < source.size(); begin += kChunkBytes) {
      InterruptScope::poll();
      const std::string bytes = source.read_string(
          begin, std::min<std::uint64_t>(kChunkBytes + kLongDescriptor, source.size() - begin));
      for (std::size_t at = bytes.find("PK"); at < kChunkBytes; at = bytes.find("PK", at + 1)) {
        const std::string_view rest = std::string_view(bytes).substr(at, kLongDescriptor);
        if (rest.starts_with(zip::kLocalSignature)) headers_.push_back(begin + at);
        if (rest.starts_with(zip::kDescriptorSignature)) note_descriptor(begin + at, rest);
      }
    }
  }

  std::optional<std::uint64_t> first_header_from(std::uint64_t offset) const {
    const auto found = std::ranges::lower_bound(headers_, offset);
    return found == headers_.end() ? std::nullopt : std::optional(*found);
  }

  const Descriptor* descriptor_of_data_at(std::uint64_t offset) const {
    const auto found = descriptors_.find(offset);
    return found == descriptors_.end() ? nullptr : &found->second;
  }

 private:
  // Its sizes have 32 bits each, or 64.
  void note_descriptor(std::uint64_t offset, std::string_view bytes) {
    if (bytes.size() < zip::kDescriptorCrcAndSize) return;
    const std::size_t known = bytes.size();
    std::string whole(bytes);
    whole.resize(kLongDescriptor);
    const auto crc = get<std::uint32_t>(whole, 4);
    const auto note = [&](std::uint64_t stored_size, std::uint64_t size) {
      if (stored_size <= offset)
        descriptors_.try_emplace(offset - stored_size, Descriptor{crc, stored_size, size});
    };
    if (known >= kShortDescriptor)
      note(get<std::uint64_t>(whole, 8), get<std::uint64_t>(whole, 16));
    note(get<std::uint32_t>(whole, 8), get<std::uint32_t>(whole, 12));
  }

  std::vector<std::uint64_t> headers_;
  std::map<std::uint64_t, Descriptor> descriptors_;  ///< By where their data would start.
};

/// None if the file ends inside the header.
std::optional<Record> read_header(const Source& source, std::uint64_t offset) {
  if (source.size() - offset < zip::kLocalBytes) return std::nullopt;
  const std::string fixed = source.read_string(offset, zip::kLocalBytes);
  const std::size_t name_size = get<std::uint16_t>(fixed, 26);
  const std::size_t rest_size = name_size + get<std::uint16_t>(fixed, 28);
  if (source.size() - offset - zip::kLocalBytes < rest_size) return std::nullopt;
  const std::string rest = source.read_string(offset + zip::kLocalBytes, rest_size);
  Record record{.name = rest.substr(0, name_size),
                .header_offset = offset,
                .stored_size = get<std::uint32_t>(fixed, 18),
                .size = get<std::uint32_t>(fixed, 22),
                .crc = get<std::uint32_t>(fixed, 14),
                .method = get<std::uint16_t>(fixed, 8),
                .flags = get<std::uint16_t>(fixed, 6),
                .data_offset = offset + zip::kLocalBytes + rest_size};
  try {
    apply_zip64_field(std::string_view(rest).substr(name_size), record);
  } catch (const CorruptError&) {
    return std::nullopt;
  }
  return record;
}

/// Gives the record its size and CRC. Returns false if they cannot be told.
bool measure(Record& record, const Signatures& signatures, std::uint64_t file_size) {
  const std::uint64_t left = file_size - record.data_offset;
  if (const Descriptor* found = signatures.descriptor_of_data_at(record.data_offset);
      found && (record.flags & kHasDescriptor) != 0) {
    record.crc = found->crc;
    record.stored_size = found->stored_size;
    record.size = record.method == zip::kStored ? found->stored_size : found->size;
  } else if ((record.flags & kHasDescriptor) != 0 || record.stored_size > left) {
    record.is_cut = true;
    record.crc = 0;
    record.size = record.stored_size = left;
    return record.method == zip::kStored && record.is_readable();
  }
  return record.is_readable();
}

std::map<std::string, Record> scan(const Source& source) {
  const Signatures signatures(source);
  std::map<std::string, Record> records;
  std::string first_name;
  for (std::uint64_t from = 0; const auto offset = signatures.first_header_from(from);) {
    from = *offset + 1;
    std::optional<Record> record = read_header(source, *offset);
    if (!record || !measure(*record, signatures, source.size())) continue;
    from = record->data_offset + (record->is_cut ? 0 : record->stored_size);
    if (records.empty()) first_name = record->name;
    if (records.try_emplace(record->name, *record).second) continue;
    // The first name again starts another save. Any other is damaged in one of the two places.
    if (record->name != first_name) records.erase(record->name);
    break;
  }
  return records;
}

bool is_intact(const SourcePtr& source, const Record& record) {
  const auto alone = std::make_shared<ZipReader>(source, std::vector{record});
  const Transfer check{alone->open(alone->records().front())};
  return try_transfers({&check, 1}).front().empty();
}

/// A record's data ends where its descriptor, or else the next header, starts.
std::uint64_t data_offset_before(const Source& source, const Record& record, std::uint64_t end) {
  for (const std::size_t size : {kShortDescriptor, kLongDescriptor}) {
    if (end - record.header_offset >= size + record.stored_size &&
        source.read_string(end - size, 4) == zip::kDescriptorSignature)
      return end - size - record.stored_size;
  }
  return end - record.stored_size;
}

void add_from_directory(const SourcePtr& source, std::map<std::string, Record>& records) {
  const ZipReader zip(source, true);
  const std::vector<Record>& listed = zip.records();
  for (std::size_t i = 0; i < listed.size(); ++i) {
    Record record = listed[i];
    const auto found = records.find(record.name);
    if (found != records.end() && !found->second.is_cut && found->second.crc == record.crc &&
        found->second.size == record.size)
      continue;
    const std::uint64_t end =
        i + 1 < listed.size() ? listed[i + 1].header_offset : zip.end().directory_offset;
    const std::optional<Record> header = read_header(*source, record.header_offset);
    for (const std::uint64_t offset :
         {header ? header->data_offset : 0, data_offset_before(*source, record, end)}) {
      record.data_offset = offset;
      if (offset == 0 || !record.is_readable() || !is_intact(source, record)) continue;
      records.insert_or_assign(record.name, record);
      break;
    }
  }
}

}  // namespace

std::shared_ptr<ZipReader> salvage_zip(const SourcePtr& source) {
  std::map<std::string, Record> found = scan(*source);
  try {
    add_from_directory(source, found);
  } catch (const CorruptError&) {  // NOLINT(bugprone-empty-catch): it is what a salvage expects.
  }
  std::vector<Record> records;
  for (auto& [name, record] : found) records.push_back(std::move(record));
  return std::make_shared<ZipReader>(source, std::move(records));
}

}  // namespace tensorkeep
