#include "io/source.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <mutex>

#include "tensorkeep/error.hpp"

namespace tensorkeep {
namespace {

class StorageSource final : public Source {
 public:
  explicit StorageSource(StoragePtr storage) : storage_(std::move(storage)) {}

  std::uint64_t size() const override { return storage_->size(); }
  Access access() const override { return storage_->access(); }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    storage_->read(offset, out);
    return out.size();
  }

  StoragePtr storage_;
};

class Remainder final : public Source {
 public:
  Remainder(SourcePtr source, std::uint64_t offset)
      : source_(std::move(source)), offset_(std::min(offset, source_->size())) {}

  std::uint64_t size() const override { return source_->size() - offset_; }
  Access access() const override { return source_->access(); }
  bool is_remote() const override { return source_->is_remote(); }
  std::string version() const override { return source_->version(); }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    source_->read(offset_ + offset, out);
    return out.size();
  }

  SourcePtr source_;
  std::uint64_t offset_;
};

class EndsKeeper final : public Source {
 public:
  EndsKeeper(SourcePtr source, std::size_t bytes)
      : source_(std::move(source)), bytes_(std::min<std::uint64_t>(bytes, source_->size())) {}

  std::uint64_t size() const override { return source_->size(); }
  Access access() const override { return source_->access(); }
  bool is_remote() const override { return source_->is_remote(); }
  std::string version() const override { return source_->version(); }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    const bool is_in_head = offset + out.size() <= bytes_;
    const std::uint64_t start = is_in_head ? 0 : size() - bytes_;
    if (offset < start) {
      source_->read(offset, out);
      return out.size();
    }
    const std::scoped_lock lock(mutex_);
    std::string& end = is_in_head ? head_ : tail_;
    if (end.empty()) end = source_->read_string(start, bytes_);
    return end.copy(reinterpret_cast<char*>(out.data()), out.size(), offset - start);
  }

  SourcePtr source_;
  std::size_t bytes_;
  mutable std::mutex mutex_;
  mutable std::string head_;
  mutable std::string tail_;
};

}  // namespace

void Source::require(std::uint64_t offset, std::uint64_t count) const {
  if (offset <= size() && count <= size() - offset) return;
  throw CorruptError(
      fmt::format("the file is truncated: it has {} bytes, but {} are expected at offset {}",
                  size(), count, offset),
      "Copy or download it again");
}

void Source::read(std::uint64_t offset, std::span<std::byte> out) const {
  require(offset, out.size());
  while (!out.empty()) {
    const std::size_t count = read_some(offset, out);
    if (count == 0) {
      throw CorruptError(fmt::format(
          "the file was truncated while it was being read: it had {} bytes, and byte {} is gone",
          size(), offset));
    }
    offset += count;
    out = out.subspan(count);
  }
}

std::string Source::read_string(std::uint64_t offset, std::uint64_t count) const {
  require(offset, count);
  std::string bytes(count, '\0');
  read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::string read_verified(const StoragePtr& storage) {
  std::string bytes = StorageSource(storage).read_string(0, storage->size());
  storage->verify();
  return bytes;
}

void require_data(const Source& source, std::uint64_t offset, std::uint64_t count) {
  try {
    source.require(offset, count);
  } catch (const CorruptError& error) {
    throw CorruptError(error.cause(), Remedy::Action::Salvage);
  }
}

SourcePtr skip_bytes(SourcePtr source, std::uint64_t offset) {
  return offset == 0 ? source : std::make_shared<Remainder>(std::move(source), offset);
}

SourcePtr keep_ends(SourcePtr source, std::size_t bytes) {
  return std::make_shared<EndsKeeper>(std::move(source), bytes);
}

SourcePtr storage_source(StoragePtr storage) {
  return std::make_shared<StorageSource>(std::move(storage));
}

}  // namespace tensorkeep
