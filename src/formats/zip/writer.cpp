#include "formats/zip/writer.hpp"

#include <algorithm>

#include "base/little_endian.hpp"
#include "formats/zip/checksums.hpp"
#include "formats/zip/layout.hpp"

namespace tensorkeep {
namespace {

constexpr std::uint16_t kVersion = 20;
constexpr std::uint16_t kVersionZip64 = 45;
constexpr std::uint16_t kFirstOfJanuary1980 = 0x21;
constexpr std::uint64_t kAlignment = 64;

bool is_wide(std::uint64_t value) { return value >= zip::kSeeZip64; }

std::uint32_t narrow(std::uint64_t value) {
  return static_cast<std::uint32_t>(std::min<std::uint64_t>(value, zip::kSeeZip64));
}

// The fields that a local header and a directory entry have in common, up to the name's length.
void put_common(std::string& out, bool zip64, std::uint32_t crc, std::uint32_t size,
                std::size_t name_size) {
  put(out, zip64 ? kVersionZip64 : kVersion);
  put(out, zip::kDescriptorAndUtf8);
  put(out, zip::kStored);
  put<std::uint16_t>(out, 0);  // Time.
  put(out, kFirstOfJanuary1980);
  put(out, crc);
  put(out, size);
  put(out, size);
  put<std::uint16_t>(out, name_size);
}

std::string zip64_field(const std::vector<std::uint64_t>& values) {
  std::string field;
  if (values.empty()) return field;
  put(field, zip::kZip64Field);
  put<std::uint16_t>(field, 8 * values.size());
  for (const std::uint64_t value : values) put(field, value);
  return field;
}

void put_end(std::string& out, std::uint64_t count, std::uint64_t offset, std::uint64_t size) {
  out += zip::kEnd64Signature;
  put<std::uint64_t>(out, zip::kEnd64Bytes - 12);
  put(out, kVersionZip64);
  put(out, kVersionZip64);
  put<std::uint64_t>(out, 0);  // This disk, and the directory's.
  for (const std::uint64_t field : {count, count, size, offset}) put(out, field);

  out += zip::kLocatorSignature;
  put<std::uint32_t>(out, 0);
  put(out, offset + size);
  put<std::uint32_t>(out, 1);  // Disks.

  out += zip::kEndSignature;
  put<std::uint32_t>(out, 0);
  const auto short_count = static_cast<std::uint16_t>(std::min<std::uint64_t>(count, 0xFFFF));
  put(out, short_count);
  put(out, short_count);
  put(out, narrow(size));
  put(out, narrow(offset));
  put<std::uint16_t>(out, 0);  // Comment.
}

}  // namespace

// The CRC and the sizes follow the data, in a descriptor.
void ZipWriter::put_local_header(std::string& out, const Entry& entry) {
  const bool wide = is_wide(entry.size);
  const std::string zip64 = wide ? zip64_field({0, 0}) : "";
  const std::uint64_t unpadded =
      entry.header_offset + zip::kLocalBytes + entry.name.size() + zip64.size() + 4;
  const std::uint64_t padding = -unpadded % kAlignment;

  out += zip::kLocalSignature;
  put_common(out, wide, 0, wide ? zip::kSeeZip64 : 0, entry.name.size());
  put<std::uint16_t>(out, zip64.size() + 4 + padding);
  out += entry.name;
  out += zip64;
  out += zip::kPaddingField;
  put<std::uint16_t>(out, padding);
  out.append(padding, zip::kPadding);
}

void ZipWriter::put_descriptor(std::string& out, const Entry& entry, std::uint32_t crc) {
  out += zip::kDescriptorSignature;
  put(out, crc);
  for (int copy = 0; copy < 2; ++copy) {
    if (is_wide(entry.size)) {
      put(out, entry.size);
    } else {
      put(out, narrow(entry.size));
    }
  }
}

void ZipWriter::put_directory_entry(std::string& out, const Entry& entry, std::uint32_t crc) {
  std::vector<std::uint64_t> wide;
  for (const std::uint64_t value : {entry.size, entry.size, entry.header_offset}) {
    if (is_wide(value)) wide.push_back(value);
  }
  const std::string extra = zip64_field(wide);
  out += zip::kEntrySignature;
  put(out, kVersionZip64);
  put_common(out, !wide.empty(), crc, narrow(entry.size), entry.name.size());
  put<std::uint16_t>(out, extra.size());
  out.append(10, '\0');  // Comment, disk and attributes.
  put(out, narrow(entry.header_offset));
  out += entry.name;
  out += extra;
}

std::uint32_t ZipWriter::crc_of(std::size_t index) const {
  return plan_.checksums(index).whole(entries_[index].size);
}

void ZipWriter::add(std::string_view name, StoragePtr content) {
  const Entry& entry =
      entries_.emplace_back(Entry{folder_ + std::string(name), plan_.size(), content->size()});
  header_.clear();
  put_local_header(header_, entry);
  plan_.append(header_);
  const std::size_t index = plan_.append_payload(std::move(content));
  const std::size_t size = is_wide(entry.size) ? zip::kLongDescriptor : zip::kShortDescriptor;
  plan_.append_deferred(size, [this, index](std::string& out) {
    put_descriptor(out, entries_[index], crc_of(index));
  });
}

// Everything after the last record that was added, given that it starts at `offset`.
void ZipWriter::put_tail(std::string& out, std::uint64_t offset) const {
  std::string list = checksum_list_header();
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    // The zip's own CRC is all that a record of one block needs.
    if (entries_[i].size <= kBlockBytes) continue;
    list += checksum_list_line(entries_[i].name.substr(folder_.size()), plan_.checksums(i));
  }
  const Entry last{folder_ + std::string(kChecksumRecord), offset, list.size()};
  put_local_header(out, last);
  put_descriptor(out += list, last, crc32(list));

  const std::size_t directory = out.size();
  for (std::size_t i = 0; i < entries_.size(); ++i)
    put_directory_entry(out, entries_[i], crc_of(i));
  put_directory_entry(out, last, crc32(list));
  put_end(out, entries_.size() + 1, offset + directory, out.size() - directory);
}

void ZipWriter::write(Sink& sink) {
  const std::uint64_t offset = plan_.size();
  header_.clear();
  put_tail(header_, offset);
  plan_.append_deferred(header_.size(),
                        [this, offset](std::string& out) { put_tail(out, offset); });
  plan_.write(sink);
}

}  // namespace tensorkeep
