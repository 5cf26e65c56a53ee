#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "io/source.hpp"
#include "store/codec/planes.hpp"
#include "store/folder.hpp"
#include "tensorkeep/io.hpp"

// A pack is a file of records. It is written once and never changed.
namespace tensorkeep::store {

/// Open packs, which pruning spares. Once they are added, any number of threads may read them.
class OpenPacks {
 public:
  /// Returns false if the pack is gone.
  bool add(const Folder& folder, PackId pack);
  bool has(PackId pack) const { return packs_.contains(pack); }
  std::size_t count() const { return packs_.size(); }
  Access access() const { return access_; }

  /// A record that has passed its checksum, valid until this thread reads another. Throws
  /// CorruptError if it fails, or if its pack is not here.
  std::string_view read(const Location& location) const;

  /// The content of a record, and of its base if it has one.
  ElementLayout decode(const Location& record, const std::optional<Location>& base,
                       std::span<std::byte> out) const;

 private:
  struct Pack {
    std::unique_ptr<Lock> lock;
    SourcePtr source;
  };
  std::map<PackId, Pack> packs_;
  Access access_ = Access::Parallel;
};

/// A new pack, which leaves no trace unless it is committed.
class PackWriter {
 public:
  explicit PackWriter(const Folder& folder);

  /// Some records on their way into the pack. Each thread has its own.
  class Batch {
   public:
    explicit Batch(PackWriter& writer);

    /// `encode` appends one record. `location` is set by flush(), and must stay where it is.
    template <class Encode>
    void add(Location& location, const Encode& encode) {
      const std::size_t begin = bytes_.size();
      encode(bytes_);
      note(location, begin);
    }
    void flush();

   private:
    void note(Location& location, std::size_t begin);

    PackWriter& writer_;
    std::string& bytes_;
    std::vector<Location*> locations_;
  };

  /// Call it under the store's lock. A pack with no records is dropped.
  void commit();

 private:
  PackId id_;
  std::unique_ptr<Sink> sink_;
  std::atomic<std::uint64_t> size_;
};

}  // namespace tensorkeep::store
