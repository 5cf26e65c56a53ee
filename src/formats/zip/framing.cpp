#include "formats/zip/framing.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "base/little_endian.hpp"
#include "formats/zip/layout.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep {
namespace {

using Record = ZipReader::Record;

void require(bool holds, std::string_view part, const Record* record = nullptr) {
  if (holds) return;
  throw CorruptError(fmt::format("the {}{} is damaged", part,
                                 record ? " of record " + in_quotes(record->name) : ""));
}

bool is_one_of(std::uint64_t value, std::initializer_list<std::uint64_t> allowed) {
  return std::ranges::count(allowed, value) > 0;
}

/// Whether torch or we wrote it, so that more is known of its fields than the format says.
bool is_torch_style(const Record& record, std::string_view entry) {
  return record.flags == zip::kDescriptorAndUtf8 && record.method == zip::kStored &&
         get<std::uint16_t>(entry, 12) == 0;
}

// An optional zip64 field, which repeats what the directory says or leaves it out, and the padding.
bool is_torch_extra(std::string_view extra, const Record& record) {
  if (extra.size() >= 4 && get<std::uint16_t>(extra, 0) == zip::kZip64Field) {
    const std::size_t end = 4 + get<std::uint16_t>(extra, 2);
    if (end > extra.size() || end % 8 != 4) return false;
    for (std::size_t at = 4; at < end; at += 8) {
      if (!is_one_of(get<std::uint64_t>(extra, at), {0, record.size, record.header_offset}))
        return false;
    }
    extra.remove_prefix(end);
  }
  return extra.size() >= 4 && extra.starts_with(zip::kPaddingField) &&
         get<std::uint16_t>(extra, 2) == extra.size() - 4 &&
         extra.find_first_not_of(zip::kPadding, 4) == std::string_view::npos;
}

bool header_agrees(std::string_view header, std::string_view entry, const Record& record) {
  constexpr std::uint16_t kPlainVersion = 20;
  const auto is_size = [&](std::size_t at, std::uint64_t size) {
    return is_one_of(get<std::uint32_t>(header, at), {0, size, zip::kSeeZip64});
  };
  // The flags and the method.
  if (header.substr(6, 4) != entry.substr(8, 4) ||
      !is_one_of(get<std::uint32_t>(header, 14), {0, record.crc}) ||
      !is_size(18, record.stored_size) || !is_size(22, record.size)) {
    return false;
  }
  const bool has_same_time = header.substr(10, 4) == entry.substr(12, 4);
  if (!is_torch_style(record, entry)) return has_same_time;
  // Only the directory needs zip64 for a small record that lies far into the file.
  const bool has_same_version =
      header.substr(4, 2) == entry.substr(6, 2) ||
      (record.header_offset >= zip::kSeeZip64 && get<std::uint16_t>(header, 4) == kPlainVersion);
  // The CRC and the sizes come after the data.
  const bool is_blank = header.substr(14, 12).find_first_not_of(std::string_view("\0\xFF", 2)) ==
                        std::string_view::npos;
  return has_same_version && has_same_time && is_blank &&
         is_torch_extra(header.substr(zip::kLocalBytes + record.name.size()), record);
}

bool is_descriptor(std::string_view bytes, const Record& record) {
  if (bytes.size() % 8 == 0 && bytes.starts_with(zip::kDescriptorSignature)) bytes.remove_prefix(4);
  std::string narrow;
  std::string wide;
  put(narrow, record.crc);
  put(wide, record.crc);
  for (const std::uint64_t size : {record.stored_size, record.size}) {
    put(narrow, static_cast<std::uint32_t>(size));
    put(wide, size);
  }
  return bytes == narrow || bytes == wide;
}

/// Checks what lies around the record's data, up to `end`.
void check_record(const Source& source, const Record& record, std::string_view entry,
                  std::uint64_t end) {
  const std::string start =
      source.read_string(record.header_offset, zip::kLocalBytes + record.name.size());
  const std::uint64_t header_size = start.size() + get<std::uint16_t>(start, 28);
  const std::uint64_t data_end = record.header_offset + header_size + record.stored_size;
  if (!start.starts_with(zip::kLocalSignature) || !start.ends_with(record.name) ||
      get<std::uint16_t>(start, 26) != record.name.size() || data_end > end) {
    return require(record.size > 0, "header", &record);
  }
  require(header_agrees(source.read_string(record.header_offset, header_size), entry, record),
          "header", &record);
  require(record.size > 0 || record.crc == 0, "checksum", &record);
  const std::uint64_t rest = end - data_end;
  const bool has_descriptor = (record.flags & zip::kHasDescriptor) != 0;
  require(has_descriptor ? rest <= zip::kLongDescriptor &&
                               is_descriptor(source.read_string(data_end, rest), record)
                         : rest == 0,
          "end", &record);
}

// Nothing repeats these, but one writer gives all entries the same: its version, the disk and the
// attributes.
std::string writer_fields(std::string_view entry) {
  return fmt::format("{}{}", entry.substr(4, 2), entry.substr(34, 8));
}

void check_end_records(std::string_view bytes, const zip::End& end, bool is_torch_style) {
  constexpr std::string_view kPart = "end of the zip's directory";
  if (bytes.starts_with(zip::kEnd64Signature)) {
    // Ours, and that of torch's zip library.
    const bool has_known_versions =
        is_one_of(get<std::uint32_t>(bytes, 12), {0x002D002D, 0x002D031E});
    require(get<std::uint64_t>(bytes, 4) == zip::kEnd64Bytes - 12 &&
                (has_known_versions || !is_torch_style) && get<std::uint64_t>(bytes, 16) == 0 &&
                get<std::uint64_t>(bytes, 24) == end.entries,
            kPart);
    bytes.remove_prefix(zip::kEnd64Bytes);
    require(get<std::uint32_t>(bytes, 4) == 0 &&
                get<std::uint64_t>(bytes, 8) == end.directory_offset + end.directory_size &&
                get<std::uint32_t>(bytes, 16) == 1,
            kPart);
    bytes.remove_prefix(zip::kLocatorBytes);
  }
  const auto is_count = [&](std::size_t at) {
    return is_one_of(get<std::uint16_t>(bytes, at), {end.entries, 0xFFFF});
  };
  require(get<std::uint32_t>(bytes, 4) == 0 && is_count(8) && is_count(10) &&
              is_one_of(get<std::uint32_t>(bytes, 12), {end.directory_size, zip::kSeeZip64}) &&
              is_one_of(get<std::uint32_t>(bytes, 16), {end.directory_offset, zip::kSeeZip64}) &&
              get<std::uint16_t>(bytes, 20) == bytes.size() - zip::kEndBytes,
          kPart);
}

}  // namespace

void check_zip_framing(const ZipReader& zip, const Source& source) {
  const zip::End& end = zip.end();
  const std::string tail =
      source.read_string(end.directory_offset, end.zip_size - end.directory_offset);
  const std::vector<Record>& records = zip.records();
  require(records.empty() || records.front().header_offset == 0, "start of the zip");
  std::string torch_fields;
  for (std::size_t i = 0; i < records.size(); ++i) {
    const Record& record = records[i];
    const std::string_view entry = std::string_view(tail).substr(record.entry_offset);
    check_record(source, record, entry,
                 i + 1 < records.size() ? records[i + 1].header_offset : end.directory_offset);
    if (!is_torch_style(record, entry)) continue;
    if (torch_fields.empty()) torch_fields = writer_fields(entry);
    require(writer_fields(entry) == torch_fields, "directory entry", &record);
  }
  check_end_records(std::string_view(tail).substr(end.directory_size), end, !torch_fields.empty());
  for (const Record& record : records) {
    if (!record.is_readable()) zip.open(record);  // It says why.
  }
}

}  // namespace tensorkeep
