#pragma once

#include <string>
#include <vector>

#include "io/file_plan.hpp"

namespace tensorkeep {

/// Lays out an uncompressed zip whose records start at multiples of 64 bytes, then writes it.
/// Nothing in it depends on the time, and it is written front to back, so any Sink will do.
class ZipWriter {
 public:
  /// Every record goes under `folder`, which ends with a slash.
  explicit ZipWriter(std::string folder) : folder_(std::move(folder)) {}
  ZipWriter(const ZipWriter&) = delete;
  ZipWriter& operator=(const ZipWriter&) = delete;

  void add(std::string_view name, StoragePtr content);

  /// Writes the records, the list of block checksums and the directory. Does not commit.
  void write(Sink& sink);

 private:
  struct Entry {
    std::string name;
    std::uint64_t header_offset;
    std::uint64_t size;
  };

  static void put_local_header(std::string& out, const Entry& entry);
  static void put_descriptor(std::string& out, const Entry& entry, std::uint32_t crc);
  static void put_directory_entry(std::string& out, const Entry& entry, std::uint32_t crc);
  std::uint32_t crc_of(std::size_t index) const;
  void put_tail(std::string& out, std::uint64_t offset) const;

  std::string folder_;
  std::string header_;  ///< Reused for each record.
  FilePlan plan_;
  std::vector<Entry> entries_;  ///< In step with the plan's payloads.
};

}  // namespace tensorkeep
