#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "tensorkeep/storage.hpp"

namespace tensorkeep {

/// Bytes to be read by offset. Every member may be called from several threads at once.
/// Something that cannot seek becomes a Source through spool().
class Source {
 public:
  Source() = default;
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  virtual std::uint64_t size() const = 0;

  /// Fills `out` from `offset` on. Throws CorruptError if the bytes end before it is full.
  void read(std::uint64_t offset, std::span<std::byte> out) const;
  std::string read_string(std::uint64_t offset, std::uint64_t count) const;

  /// Throws CorruptError unless the range lies inside the source.
  void require(std::uint64_t offset, std::uint64_t count) const;

  virtual Access access() const { return Access::Parallel; }

  /// An open file with the same bytes at the same offsets, for mapping, or -1.
  virtual int descriptor() const { return -1; }

 private:
  /// Reads the start of a range inside size(), and returns its length: 0 only if the bytes are
  /// gone.
  virtual std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const = 0;
};

using SourcePtr = std::shared_ptr<const Source>;

/// A file, which stays readable if it is replaced or deleted. A pipe or device is spooled.
SourcePtr open_source(const std::filesystem::path& path);

/// A regular file that is open already, whose position is neither used nor changed. The result has
/// a descriptor of its own. Errors call the file `name`.
SourcePtr open_descriptor(int descriptor, const std::filesystem::path& name);

/// open_source() for a name that another file gave, which may not stand for a pipe or device.
SourcePtr open_regular_file(const std::filesystem::path& path);

/// Whether such a name, joined to a folder, stays inside it. Symbolic links are followed, because
/// caches of models are made of them.
bool is_inside_folder(std::string_view name);

/// How many bytes this process has read from files, for a progress bar.
std::uint64_t bytes_read_from_files();

/// All of a storage, verified.
std::string read_verified(const StoragePtr& storage);

/// The bytes of a storage.
SourcePtr storage_source(StoragePtr storage);

/// The bytes of `source` from `offset` on, or none if it ends before that.
SourcePtr skip_bytes(SourcePtr source, std::uint64_t offset);

/// `source`, with up to `bytes` at each end kept once they have been read. Parsers make many small
/// reads there, and each may be a request to a server.
SourcePtr keep_ends(SourcePtr source, std::size_t bytes);

/// Copies a stream into a temporary file that has no name. `read` fills the start of its argument
/// and returns how much that is: 0 at the end.
SourcePtr spool(const std::function<std::size_t(std::span<std::byte>)>& read);

/// The `size` bytes that a raw deflate stream expands to.
SourcePtr inflate(StoragePtr deflated, std::uint64_t size);

}  // namespace tensorkeep
