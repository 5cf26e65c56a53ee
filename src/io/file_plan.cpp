#include "io/file_plan.hpp"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <stdexcept>

#include "io/parallel.hpp"

namespace tensorkeep {
namespace {

/// Lets numbered tasks through one at a time, in order.
class Turnstile {
 public:
  /// Runs `action` after those of all lower numbers. Returns false instead if cancelled.
  template <class Action>
  bool pass(std::size_t number, const Action& action) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return next_ == number || cancelled_; });
    if (cancelled_) return false;
    action();
    ++next_;
    changed_.notify_all();
    return true;
  }

  void cancel() {
    const std::scoped_lock lock(mutex_);
    cancelled_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t next_ = 0;
  bool cancelled_ = false;
};

// Checksums the copy rather than the original, so that the file agrees with itself even if another
// thread is changing the tensor, and in steps that are still in the cache.
std::uint32_t copy_with_crc(const Storage& storage, std::uint64_t offset,
                            std::span<std::byte> out) {
  const std::size_t step = storage.is_addressable() ? std::size_t{128} << 10 : out.size();
  std::uint32_t crc = 0;
  for (std::size_t done = 0; done < out.size(); done += step) {
    const auto part = out.subspan(done, std::min(step, out.size() - done));
    storage.read(offset + done, part);
    crc = crc32(part, crc);
  }
  return crc;
}

}  // namespace

void FilePlan::add_segment(Kind kind, std::uint64_t size, std::size_t index) {
  if (size > 0) segments_.push_back({kind, size_, size, index});
  size_ += size;
}

void FilePlan::append(std::string_view bytes) {
  add_segment(Kind::Literal, bytes.size(), literals_.size());
  literals_ += bytes;
}

std::size_t FilePlan::append_payload(StoragePtr storage) {
  add_segment(Kind::Payload, storage->size(), payloads_.size());
  Checksums checksums;
  checksums.blocks.resize(checksums.block_count(storage->size()));
  payloads_.push_back({std::move(storage), std::move(checksums)});
  return payloads_.size() - 1;
}

void FilePlan::append_deferred(std::uint64_t size, std::function<void(std::string&)> make) {
  add_segment(Kind::Deferred, size, deferred_.size());
  deferred_.push_back(std::move(make));
}

std::vector<FilePlan::Piece> FilePlan::fill(std::uint64_t begin, std::span<std::byte> chunk) const {
  std::vector<Piece> pieces;
  auto segment = std::ranges::upper_bound(segments_, begin, {}, &Segment::begin) - 1;
  while (!chunk.empty()) {
    const std::uint64_t offset = begin - segment->begin;
    auto bytes = chunk.first(std::min<std::uint64_t>(chunk.size(), segment->size - offset));
    if (segment->kind == Kind::Literal) {
      std::memcpy(bytes.data(), literals_.data() + segment->index + offset, bytes.size());
    } else if (segment->kind == Kind::Payload) {
      bytes =
          bytes.first(std::min<std::uint64_t>(bytes.size(), kBlockBytes - offset % kBlockBytes));
      const std::uint32_t crc = copy_with_crc(*payloads_[segment->index].storage, offset, bytes);
      pieces.push_back({&*segment, offset, bytes, crc});
    } else {
      pieces.push_back({&*segment, offset, bytes, 0});
    }
    begin += bytes.size();
    chunk = chunk.subspan(bytes.size());
    if (offset + bytes.size() == segment->size) ++segment;
  }
  return pieces;
}

void FilePlan::seal(const std::vector<Piece>& pieces) {
  for (const auto& [segment, offset, bytes, crc] : pieces) {
    const bool is_last = offset + bytes.size() == segment->size;
    if (segment->kind == Kind::Payload) {
      Payload& payload = payloads_[segment->index];
      std::uint32_t& block = payload.checksums.blocks[offset / kBlockBytes];
      block = crc32_join(block, crc, bytes.size());
      if (is_last) payload.storage->verify();
      continue;
    }
    if (offset == 0) {
      made_.clear();
      deferred_[segment->index](made_);
    }
    if (made_.size() != segment->size) throw std::logic_error("deferred bytes changed size");
    std::memcpy(bytes.data(), made_.data() + offset, bytes.size());
  }
}

void FilePlan::write(Sink& sink) {
  Access access = sink.can_seek() ? Access::Latent : Access::Sequential;
  for (const Payload& payload : payloads_) access = combine(access, payload.storage->access());
  sink.reserve(size_);

  Turnstile in_order;
  const std::size_t chunks = (size_ + kChunkBytes - 1) / kChunkBytes;
  parallel_for(chunks, worker_count(access), [&](std::size_t index, Buffer& buffer) {
    try {
      const std::uint64_t begin = std::uint64_t{index} * kChunkBytes;
      const auto chunk = buffer.take(std::min<std::uint64_t>(kChunkBytes, size_ - begin));
      const std::vector<Piece> pieces = fill(begin, chunk);
      if (in_order.pass(index, [&] { seal(pieces); })) sink.write(begin, chunk);
    } catch (...) {
      in_order.cancel();
      throw;
    }
  });
}

}  // namespace tensorkeep
