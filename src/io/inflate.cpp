#include <algorithm>
#include <mutex>
#include <new>
#include <vector>

#include <zlib.h>

#include "io/parallel.hpp"
#include "io/source.hpp"
#include "io/source_storage.hpp"
#include "tensorkeep/error.hpp"

namespace tensorkeep {
namespace {

constexpr int kRawDeflate = -MAX_WBITS;
constexpr int kGzip = MAX_WBITS + 16;

/// One pass over a deflate stream.
class Inflater {
 public:
  Inflater(const Storage& deflated, int framing) : deflated_(deflated) {
    if (inflateInit2(&stream_, framing) != Z_OK) throw std::bad_alloc();
  }
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&stream_); }

  std::uint64_t position() const { return produced_; }

  /// Fills `out`, which is at most a chunk, or as much as there is left. Returns how much that is.
  std::size_t next_some(std::span<std::byte> out) {
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    stream_.avail_out = static_cast<uInt>(out.size());
    while (stream_.avail_out > 0 && !has_ended_) {
      if (stream_.avail_in == 0) refill();
      const int status = ::inflate(&stream_, Z_NO_FLUSH);
      has_ended_ = status == Z_STREAM_END;
      if (status != Z_OK && !has_ended_) refuse();
    }
    produced_ += out.size() - stream_.avail_out;
    return out.size() - stream_.avail_out;
  }

  void next(std::span<std::byte> out) {
    if (next_some(out) < out.size()) refuse();
  }

  /// Goes on with the next member of a gzip file, if one follows.
  bool start_next_member() {
    if (stream_.avail_in == 0) refill();
    has_ended_ = stream_.avail_in == 0 || *stream_.next_in == 0 || inflateReset(&stream_) != Z_OK;
    return !has_ended_;
  }

 private:
  [[noreturn]] static void refuse() {
    throw CorruptError("a compressed record is damaged and cannot be inflated");
  }

  void refill() {
    input_.resize(std::min<std::uint64_t>(kChunkBytes / 4, deflated_.size() - consumed_));
    deflated_.read(consumed_, input_);
    consumed_ += input_.size();
    stream_.next_in = reinterpret_cast<Bytef*>(input_.data());
    stream_.avail_in = static_cast<uInt>(input_.size());
  }

  const Storage& deflated_;
  z_stream stream_{};
  std::vector<std::byte> input_;
  std::uint64_t consumed_ = 0;
  std::uint64_t produced_ = 0;
  bool has_ended_ = false;
};

class InflatingSource final : public Source {
 public:
  InflatingSource(StoragePtr deflated, std::uint64_t size)
      : deflated_(std::move(deflated)), size_(size) {}

  std::uint64_t size() const override { return size_; }
  Access access() const override { return Access::Sequential; }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    const std::scoped_lock lock(mutex_);
    // Taken out while in use, so that a failure discards it.
    std::unique_ptr<Inflater> inflater = std::move(paused_);
    if (!inflater || inflater->position() > offset) {
      inflater = std::make_unique<Inflater>(*deflated_, kRawDeflate);
    }
    Buffer skipped;
    while (const std::uint64_t gap = offset - inflater->position()) {
      inflater->next(skipped.take(std::min<std::uint64_t>(gap, kChunkBytes / 4)));
    }
    out = out.first(std::min(out.size(), kChunkBytes));
    inflater->next(out);
    if (inflater->position() < size_) paused_ = std::move(inflater);
    return out.size();
  }

  StoragePtr deflated_;
  std::uint64_t size_;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<Inflater> paused_;
};

}  // namespace

SourcePtr inflate(StoragePtr deflated, std::uint64_t size) {
  return std::make_shared<InflatingSource>(std::move(deflated), size);
}

SourcePtr gunzip(const SourcePtr& gzipped) {
  const StoragePtr bytes = range_of(gzipped, 0, gzipped->size());
  Inflater inflater(*bytes, kGzip);
  return spool([&](std::span<std::byte> out) {
    std::size_t count = inflater.next_some(out);
    while (count == 0 && inflater.start_next_member()) count = inflater.next_some(out);
    return count;
  });
}

std::string gunzip_head(const SourcePtr& gzipped, std::size_t count) {
  const StoragePtr bytes = range_of(gzipped, 0, gzipped->size());
  std::string head(count, '\0');
  try {
    head.resize(Inflater(*bytes, kGzip).next_some(std::as_writable_bytes(std::span(head))));
  } catch (const CorruptError&) {
    head.clear();
  }
  return head;
}

}  // namespace tensorkeep
