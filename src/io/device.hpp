#pragma once

#include <array>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "tensorkeep/storage.hpp"

// Memory that is not the host's, such as a GPU's. Its bytes pass through a few staging buffers,
// each with as many tensors as fit, and only the copy between one of those and the device is left
// to the caller.
namespace tensorkeep {

/// A range of one of the caller's storages, and its place in a staging buffer.
struct StagedPiece {
  std::size_t storage = 0;
  /// If there are any, the range is of what gathering each in turn gives.
  std::vector<ByteView> views{};
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::uint64_t at = 0;  ///< It is aligned for any dtype.
};

struct StagedBatch {
  std::vector<StagedPiece> pieces{};
  std::uint64_t size = 0;

  void add(StagedPiece piece);
};

/// Both are called on the thread that called upload().
struct Stage {
  std::function<std::byte*(std::uint64_t size)> reserve;
  /// Starts the copies from the buffer that was last reserved.
  std::function<void(const StagedBatch&)> send;
};

/// Reads the storages into staging buffers, in parallel, and has each sent. Then it verifies them.
void upload(const std::vector<StoragePtr>& storages, const Stage& stage,
            const std::function<std::string(std::size_t)>& describe);

/// The storages of one device, which are fetched as they are read. Only the last few batches are
/// kept, so they are best read in the order in which they were added.
class Downloads : public std::enable_shared_from_this<Downloads> {
 public:
  /// Gives the filled staging buffer, which must be addressable.
  using Fetch = std::function<StoragePtr(const StagedBatch&)>;

  /// With Access::Sequential, `fetch` is called on the reader's own thread alone.
  Downloads(Fetch fetch, Access access) : fetch_(std::move(fetch)), access_(access) {}

  /// `storage` is the caller's number for it.
  StoragePtr add(std::size_t storage, std::uint64_t size, const std::vector<ByteView>& views = {});

 private:
  class DeviceStorage;

  struct Batch {
    StagedBatch content{};
    bool is_shared = false;  ///< Between small storages.
    std::mutex fetching{};
    std::weak_ptr<const Storage> bytes{};
  };

  StoragePtr bytes_of(Batch& batch);

  Fetch fetch_;
  Access access_;
  std::mutex mutex_;
  std::shared_ptr<Batch> open_;  ///< The one that the next small storage joins.
  /// By `is_shared`, so that a large storage does not push out the small ones around it.
  std::array<std::deque<StoragePtr>, 2> kept_;
};

}  // namespace tensorkeep
