#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/scratch.hpp"
#include "formats/zip/end.hpp"
#include "io/checksum.hpp"
#include "io/source.hpp"

namespace tensorkeep {

/// The records of a zip file. Opening one reads its directory and nothing else.
/// open() is for one thread, and the storages for any.
/// It must be owned by a shared_ptr, because the storages that it gives keep it alive.
class ZipReader : public std::enable_shared_from_this<ZipReader> {
 public:
  struct Record {
    std::string name;
    std::uint64_t header_offset = 0;
    std::uint64_t stored_size = 0;
    std::uint64_t size = 0;
    std::uint32_t crc = 0;
    std::uint16_t method = 0;
    std::uint16_t flags = 0;
    std::uint64_t entry_offset = 0;  ///< Within the directory.
    std::uint64_t data_offset = 0;   ///< Zero unless a salvage has found it.
    bool is_cut =
        false;  ///< The file ends before it does, so its size is a guess and it has no CRC.

    bool is_readable() const;  ///< Neither encrypted, nor compressed by anything but deflate.
  };

  ZipReader(SourcePtr source, bool verify);

  /// Over records that a salvage has found, which have distinct names.
  ZipReader(SourcePtr source, std::vector<Record> records);

  const zip::End& end() const { return end_; }

  /// In file order.
  const std::vector<Record>& records() const { return records_; }
  const Record* find(std::string_view name) const;

  /// False if the writer left every CRC at zero, as torch does when told to skip them.
  bool has_checksums() const { return has_checksums_; }

  /// Offers block checksums by record name. Those that disagree with a record's own CRC are stale,
  /// because another tool has rewritten the record, and are ignored.
  void use_block_checksums(std::unordered_map<std::string, Checksums> by_name);

  /// The record's content, read on demand.
  StoragePtr open(const Record& record) const;

  /// The records that have not been opened.
  std::vector<const Record*> unopened() const;

  /// open(), for a record whose content will be held in memory. It must be within the limit.
  StoragePtr open_to_parse(const Record& record) const;

  /// The same, read and verified.
  std::string read(const Record& record) const;

 private:
  void read_directory();
  void index_records();
  void check_layout() const;
  std::uint64_t end_of_space(std::size_t index) const;
  std::uint64_t locate(std::size_t index) const;
  std::optional<Checksums> checksums_of(const Record& record) const;

  SourcePtr source_;
  bool verify_;
  bool has_checksums_ = false;
  zip::End end_;
  std::vector<Record> records_;
  ScratchMap<std::string_view, std::size_t> index_;
  std::unordered_map<std::string, Checksums> block_checksums_;
  mutable std::mutex mutex_;
  mutable std::vector<bool> opened_;
  mutable std::vector<std::uint64_t> data_offsets_;  ///< Zero until the local header has been read.
};

/// Takes the sizes and the offset that did not fit in 32 bits from a record's extra fields.
void apply_zip64_field(std::string_view extra, ZipReader::Record& record);

/// The records of a zip that may be truncated or damaged anywhere. It reads all of the file.
std::shared_ptr<ZipReader> salvage_zip(const SourcePtr& source);

/// Throws FormatError if such a record is too large to be parsed in memory.
void check_record_size(std::string_view name, std::uint64_t size, std::uint64_t stored_size);

}  // namespace tensorkeep
