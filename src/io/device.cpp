#include "io/device.hpp"

#include <algorithm>
#include <utility>

#include "io/mover.hpp"
#include "io/parallel.hpp"
#include "tensorkeep/context.hpp"
#include "value/views.hpp"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kAlignment = 16;
constexpr std::uint64_t kUploadBytes = 8 * kChunkBytes;
constexpr std::uint64_t kDownloadBytes = 4 * kChunkBytes;
constexpr std::uint64_t kSmallBytes = std::uint64_t{1} << 20;

std::vector<StagedBatch> plan_uploads(const std::vector<StoragePtr>& storages) {
  std::vector<StagedBatch> batches;
  for (std::size_t i = 0; i < storages.size(); ++i) {
    for (std::uint64_t offset = 0; offset < storages[i]->size();) {
      const std::uint64_t rest = storages[i]->size() - offset;
      if (batches.empty() ||
          batches.back().size + std::min<std::uint64_t>(rest, kChunkBytes) > kUploadBytes)
        batches.emplace_back();
      // A storage is split only between chunks, which are also the blocks of its checksums.
      const std::uint64_t room = kUploadBytes - batches.back().size;
      const std::uint64_t size = rest <= room ? rest : room - room % kChunkBytes;
      batches.back().add({.storage = i, .offset = offset, .size = size});
      offset += size;
    }
  }
  return batches;
}

}  // namespace

void StagedBatch::add(StagedPiece piece) {
  piece.at = size;
  size += piece.size + -piece.size % kAlignment;
  pieces.push_back(std::move(piece));
}

void upload(const std::vector<StoragePtr>& storages, const Stage& stage,
            const std::function<std::string(std::size_t)>& describe) {
  for (const StagedBatch& batch : plan_uploads(storages)) {
    std::byte* buffer = stage.reserve(batch.size);
    std::vector<Transfer> transfers;
    for (const StagedPiece& piece : batch.pieces)
      transfers.push_back(
          {slice(storages[piece.storage], piece.offset, piece.size), buffer + piece.at});
    move_unverified(transfers, [&](std::size_t i) { return describe(batch.pieces[i].storage); });
    stage.send(batch);
  }
  for (std::size_t i = 0; i < storages.size(); ++i)
    with_context([&] { return describe(i); }, [&] { storages[i]->verify(); });
}

class Downloads::DeviceStorage final : public Storage {
 public:
  /// Either one batch has all of `whole`, or each has kDownloadBytes of it.
  DeviceStorage(std::shared_ptr<Downloads> device, StagedPiece whole,
                std::vector<std::shared_ptr<Batch>> batches)
      : device_(std::move(device)), whole_(std::move(whole)), batches_(std::move(batches)) {}

  std::uint64_t size() const override { return whole_.size; }
  Access access() const override { return device_->access_; }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    while (!out.empty()) {
      const std::uint64_t skip = offset % kDownloadBytes;
      const std::size_t count = std::min<std::uint64_t>(out.size(), kDownloadBytes - skip);
      device_->bytes_of(*batches_[offset / kDownloadBytes])
          ->read(whole_.at + skip, out.first(count));
      out = out.subspan(count);
      offset += count;
    }
  }

  StoragePtr gathered(const ByteView& view) const override {
    std::vector<ByteView> views = whole_.views;
    views.push_back(view);
    std::uint64_t size = 1;
    for (const std::uint64_t count : view.shape) size *= count;
    return device_->add(whole_.storage, size, views);
  }

 private:
  std::shared_ptr<Downloads> device_;
  StagedPiece whole_;
  std::vector<std::shared_ptr<Batch>> batches_;
};

StoragePtr Downloads::add(std::size_t storage, std::uint64_t size,
                          const std::vector<ByteView>& views) {
  StagedPiece whole{.storage = storage, .views = views, .size = size};
  std::vector<std::shared_ptr<Batch>> batches;
  if (size > kSmallBytes) {
    for (std::uint64_t offset = 0; offset < size; offset += kDownloadBytes) {
      batches.push_back(std::make_shared<Batch>());
      batches.back()->content.add(
          {storage, views, offset, std::min(kDownloadBytes, size - offset)});
    }
  } else if (size > 0) {
    const std::scoped_lock lock(mutex_);
    if (!open_ || open_->content.size + size > kDownloadBytes) {
      open_ = std::make_shared<Batch>();
      open_->is_shared = true;
    }
    whole.at = open_->content.size;
    open_->content.add(whole);
    batches.push_back(open_);
  }
  return std::make_shared<DeviceStorage>(shared_from_this(), std::move(whole), std::move(batches));
}

StoragePtr Downloads::bytes_of(Batch& batch) {
  const std::scoped_lock only_fetch(batch.fetching);
  if (StoragePtr bytes = batch.bytes.lock()) return bytes;
  StoragePtr oldest;
  std::deque<StoragePtr>& kept = kept_[batch.is_shared ? 1 : 0];
  {
    const std::scoped_lock lock(mutex_);
    if (open_.get() == &batch) open_.reset();
    // Enough for the chunks that all workers are on.
    if (kept.size() >= 3) {
      oldest = std::move(kept.front());
      kept.pop_front();
    }
  }
  oldest.reset();  // Outside the lock, as its owner may need one of its own.
  StoragePtr bytes = fetch_(batch.content);
  batch.bytes = bytes;
  const std::scoped_lock lock(mutex_);
  kept.push_back(bytes);
  return bytes;
}

}  // namespace tensorkeep
