#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace tensorkeep {

/// How something is best read.
enum class Access : std::uint8_t {
  Parallel,    ///< At memory speed, from any number of threads.
  Latent,      ///< From any number of threads, which mostly wait: keep many reads in flight.
  Sequential,  ///< Front to back on one thread. Any other order works, but slowly.
};

/// Some of a storage's bytes, as an array of bytes with these strides, read in row-major order.
struct ByteView {
  std::uint64_t offset = 0;
  std::vector<std::uint64_t> shape{};
  std::vector<std::uint64_t> strides{};
};

/// The bytes behind tensors: memory, part of a file, a device, or a function of another storage.
/// Elements are little-endian. Every member may be called from several threads at once.
class Storage {
 public:
  Storage() = default;
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  virtual ~Storage() = default;

  virtual std::uint64_t size() const = 0;

  /// Fills `out` with the bytes from `offset` on. The range must lie inside the storage.
  /// The bytes are not known to be intact until verify() has returned.
  virtual void read(std::uint64_t offset, std::span<std::byte> out) const = 0;

  /// Throws CorruptError if anything read so far from the range fails its checksum. It is separate
  /// from read() because one checksum may cover many reads; whatever they left out is read here.
  virtual void verify_range(std::uint64_t /*offset*/, std::uint64_t /*count*/) const {}
  void verify() const { verify_range(0, size()); }

  /// The bytes themselves if they are addressable and stay where they are, else null.
  virtual const std::byte* data() const { return nullptr; }

  /// Whether the bytes are in this process's memory, though their owner may move them.
  virtual bool is_addressable() const { return data() != nullptr; }

  /// Calls `use` with the address of such bytes. If they move, the call is cut short or repeated,
  /// so it may only copy from them.
  virtual void with_data(const std::function<void(const std::byte*)>& use) const { use(data()); }

  virtual Access access() const { return Access::Parallel; }

  /// A storage of the view's bytes, if this one can collect them better than by many reads, as a
  /// GPU can. Else null.
  virtual std::shared_ptr<const Storage> gathered(const ByteView& /*view*/) const {
    return nullptr;
  }
};

using StoragePtr = std::shared_ptr<const Storage>;

/// A storage over the caller's memory, which must outlive it. It keeps `owner` alive, if given.
StoragePtr borrow(std::span<const std::byte> bytes, std::shared_ptr<const void> owner = nullptr);

/// A storage that owns `bytes`.
StoragePtr own(std::string bytes);

}  // namespace tensorkeep
