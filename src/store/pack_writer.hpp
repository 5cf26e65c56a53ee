#pragma once

#include "store/pack.hpp"

namespace tensorkeep::store {

/// A new pack. On a disk it is one file, which appears when it is finished. Anywhere else it goes
/// up in pieces while it is being made. Unless it is finished, it removes what it has written.
class PackWriter {
 public:
  /// `plain_bytes` is about the most that it will be given. With `keeps_copies`, pieces that go up
  /// also stay in a temporary file, so that the result can be read without a download.
  PackWriter(DirectoryPtr folder, std::uint64_t born, std::uint64_t plain_bytes, bool keeps_copies);
  PackWriter(const PackWriter&) = delete;
  PackWriter& operator=(const PackWriter&) = delete;
  ~PackWriter();

  const PackId& id() const { return id_; }
  const PackInfo& info() const { return info_; }
  bool is_local() const { return sink_ != nullptr; }

  /// From any thread. `bytes` are those of `records`, in order. Returns the number of the first.
  std::uint32_t append(std::span<const Record> records, std::string_view bytes);

  /// Once no thread appends any more.
  const std::vector<Record>& records() const { return table_.records; }

  /// On return the pack is in its place. The result is null on a disk, where it is cheap to open.
  PackPtr finish(std::vector<StoredStorage> storages);

 private:
  void write(std::string_view content, std::uint64_t offset);
  void upload(std::string_view sectors, std::size_t piece);

  DirectoryPtr folder_;
  PackId id_;
  PackInfo info_;
  bool keeps_copies_;
  std::unique_ptr<Sink> sink_;
  std::mutex mutex_;
  Table table_;
  std::string unwritten_;                    ///< The end of the content.
  std::map<std::size_t, SourcePtr> pieces_;  ///< All that were begun, with their copies if any.
};

}  // namespace tensorkeep::store
