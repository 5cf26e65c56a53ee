#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/error.hpp"
#include "tensorkeep/storage.hpp"

// The one way to reach storage. Formats see only a Source or a Sink, and whatever is made of
// several files sees only a Directory, so a driver for a new place implements these three and
// nothing else.
namespace tensorkeep {

/// Bytes to be read by offset. Every member may be called from several threads at once.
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

  /// Whether reads are requests to a server, which had better be many at once, and not repeated.
  virtual bool is_remote() const { return false; }

  /// Text that changes when the file is replaced, or empty if there is no way to tell.
  virtual std::string version() const { return {}; }

  /// An open file with the same bytes at the same offsets, for mapping, or -1.
  virtual int descriptor() const { return -1; }

 private:
  /// Reads the start of a range inside size(), and returns its length: 0 only if the bytes are
  /// gone.
  virtual std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const = 0;
};

using SourcePtr = std::shared_ptr<const Source>;

/// The bytes of a storage. With own() or borrow(), that is a file in memory.
SourcePtr storage_source(StoragePtr storage);

/// The bytes of `source` from `offset` on, or none if it ends before that.
SourcePtr skip_bytes(SourcePtr source, std::uint64_t offset);

/// Copies a stream that cannot seek into a temporary file. `read` fills the start of its argument
/// and returns how much that is: 0 at the end.
SourcePtr spool(const std::function<std::size_t(std::span<std::byte>)>& read);

/// `source`, with up to `bytes` at each end kept once they have been read. Parsers make many small
/// reads there, and each may be a request to a server.
SourcePtr keep_ends(SourcePtr source, std::size_t bytes);

/// `source` for a server that counts requests. Reads grow to 32 MiB for as long as they follow one
/// another, and what they fetch is kept in a temporary file, so that no byte is fetched twice.
SourcePtr read_ahead(SourcePtr source);

/// Where a file goes. Destroying a Sink without commit() abandons what was written.
class Sink {
 public:
  Sink() = default;
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  virtual ~Sink() = default;

  /// If true, write() takes any offsets, from several threads at once. If false, it is called
  /// from the thread that began the save, front to back.
  virtual bool can_seek() const = 0;

  /// Announces the final size, before the first write.
  virtual void reserve(std::uint64_t /*size*/) {}

  virtual void write(std::uint64_t offset, std::span<const std::byte> bytes) = 0;

  /// Returns only once the data is in its place.
  virtual void commit() = 0;
};

/// A Sink whose commit() sets `bytes`, which must outlive it.
std::unique_ptr<Sink> memory_sink(std::string& bytes);

/// Writes all that a sink is to hold, and commits it.
void write_whole(Sink& sink, std::string_view bytes);

/// Copies all of a source to a sink, and commits that.
void copy(const SourcePtr& source, Sink& sink);

class Directory;
using DirectoryPtr = std::shared_ptr<const Directory>;

/// The files of one folder, on a disk, in a bucket or anywhere else. Every member may be called
/// from several threads at once, and no answer comes from a stale cache. A failure is a
/// filesystem_error with the code that POSIX would give. A name that came from a file must pass
/// is_inside_folder().
class Directory {
 public:
  struct Status {
    enum class Kind : std::uint8_t { File, Folder, Other };
    Kind kind = Kind::File;
    std::uint64_t size = 0;
  };

  /// What a driver can promise.
  struct Guarantees {
    bool replaces_atomically = false;  ///< A reader, or a kill, finds the old file or the new.
    bool creates_exclusively =
        false;  ///< Of several racing Creation::IfAbsent, one alone succeeds.
  };

  enum class Creation : std::uint8_t {
    Replace,
    IfAbsent,  ///< commit() fails with EEXIST if there is such a file, and leaves it.
  };

  Directory() = default;
  Directory(const Directory&) = delete;
  Directory& operator=(const Directory&) = delete;
  virtual ~Directory() = default;

  /// Where a file in it is, or with no name where it is itself. It is for messages, and has no
  /// secrets.
  virtual std::string location(const std::string& name) const = 0;

  /// The same for every way to name the folder, such as through a link.
  virtual std::string identity() const { return location(""); }

  virtual Guarantees guarantees() const = 0;

  /// The names of its files and folders, in any order. A folder that does not exist has none.
  virtual std::vector<std::string> list() const = 0;

  /// None if there is nothing of that name. Links are followed.
  virtual std::optional<Status> status(const std::string& name) const = 0;

  /// It need not exist.
  virtual DirectoryPtr subfolder(const std::string& name) const = 0;

  /// Fails with EISDIR for a folder. If the file is replaced later, the source either still has the
  /// old bytes or throws CorruptError.
  virtual SourcePtr open(const std::string& name) const = 0;

  /// open() for a name that the user gave, which may also be a pipe or a device.
  virtual SourcePtr open_any(const std::string& name) const { return open(name); }

  /// Makes the folder and its parents, where the place has folders and they are missing.
  virtual void make() const {}

  /// Nothing changes until the sink commits.
  virtual std::unique_ptr<Sink> create(const std::string& name, Creation creation) const = 0;

  /// Does nothing if there is no such file.
  virtual void remove(const std::string& name) const = 0;

  /// Makes removals survive a power loss.
  virtual void sync() const {}

  /// Removes what killed saves left long ago.
  virtual void remove_abandoned() const {}
};

/// A folder of the operating system. docs/files.md says how it replaces a file.
DirectoryPtr local_directory(std::filesystem::path path);

/// Whether a name, joined to a folder, stays inside it. Symbolic links are followed, because caches
/// of models are made of them.
bool is_inside_folder(std::string_view name);

/// The step of "STORE@latest", which is the one that was saved last.
constexpr std::int64_t kLatestStep = INT64_MIN;

/// What a name stands for: something in a folder, the folder itself, or a step of the store there.
struct Address {
  DirectoryPtr folder;
  std::string name{};
  std::optional<std::int64_t> step{};

  /// For messages. It has no secrets, and is not escaped.
  std::string label() const;

  /// The address taken as a folder, whether or not one exists.
  DirectoryPtr as_folder() const { return name.empty() ? folder : folder->subfolder(name); }
};

/// Gives the folder and the name in it for a URL.
using UrlResolver = std::function<Address(const std::string& url)>;

/// The one place that decides what a name means: a path, a URL, or either with "@STEP" after a
/// store. A file of that very name comes before a step. Without `resolve_url`, a URL fails with
/// EPROTONOSUPPORT.
Address resolve(const std::string& name, const UrlResolver& resolve_url = {});

}  // namespace tensorkeep
