#include "store/pack_writer.hpp"

#include <chrono>
#include <utility>

#include "base/lease.hpp"
#include "io/scratch_region.hpp"

namespace tensorkeep::store {
namespace {

std::uint64_t new_nonce() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const std::uint64_t seconds = std::chrono::duration_cast<std::chrono::seconds>(now).count();
  return seconds << 32 | random_number() >> 32;
}

/// Enough pieces to keep every connection busy. One request takes nine stripes, and only a pack of
/// many gigabytes has larger ones.
std::uint64_t stripes_per_piece(std::uint64_t plain_bytes) {
  const std::uint64_t stripes = plain_bytes / kStripeContent;
  return std::max(std::clamp<std::uint64_t>(stripes / 64, 2, 9),
                  std::min<std::uint64_t>(stripes / 1024, 40));
}

}  // namespace

PackWriter::PackWriter(DirectoryPtr folder, std::uint64_t born, std::uint64_t plain_bytes,
                       bool keeps_copies)
    : folder_(std::move(folder)), id_{born, new_nonce()}, keeps_copies_(keeps_copies) {
  folder_->make();
  sink_ = folder_->create(piece_name(id_, 0), Directory::Creation::Replace);
  if (sink_->can_seek()) return;
  sink_.reset();
  info_.piece_stripes = stripes_per_piece(plain_bytes);
}

PackWriter::~PackWriter() {
  try {
    for (const auto& [piece, copy] : pieces_) folder_->remove(piece_name(id_, piece));
  } catch (...) {
    return;  // The failure that brought us here is the one to report. Pruning takes the rest.
  }
}

std::uint32_t PackWriter::append(std::span<const Record> records, std::string_view bytes) {
  Lease<std::string, struct Content> lease;
  std::string& full = *lease;
  std::unique_lock lock(mutex_);
  const auto first = static_cast<std::uint32_t>(table_.records.size());
  const std::uint64_t offset = info_.records_size - unwritten_.size();
  for (const Record& record : records) {
    table_.records.emplace_back(record).offset = info_.records_size;
    info_.records_size += record.size;
  }
  unwritten_ += bytes;
  const std::uint64_t unit = std::max<std::uint64_t>(info_.piece_stripes, 1) * kStripeContent;
  const std::size_t ready = unwritten_.size() / unit * unit;
  if (ready == 0) return first;
  full.swap(unwritten_);
  unwritten_.assign(full, ready);
  lock.unlock();
  write(std::string_view(full).substr(0, ready), offset);
  return first;
}

PackPtr PackWriter::finish(std::vector<StoredStorage> storages) {
  table_.storages = std::move(storages);
  const std::uint64_t offset = info_.records_size - unwritten_.size();
  unwritten_ += serialize(table_);
  info_.size = offset + unwritten_.size();
  write(unwritten_, offset);
  if (sink_) {
    sink_->commit();
    return nullptr;
  }
  const auto open = [copies = std::exchange(pieces_, {}),
                     remote = pieces_in(folder_, id_)](std::size_t piece) {
    return copies.at(piece) ? copies.at(piece) : read_ahead(remote(piece));
  };
  return std::make_shared<Pack>(id_, info_, open, table_);
}

void PackWriter::write(std::string_view content, std::uint64_t offset) {
  Lease<std::string, struct Sectors> lease;
  std::string& sectors = *lease;
  const std::uint64_t first_stripe = offset / kStripeContent;
  protect(content, first_stripe, static_cast<std::uint32_t>(id_.nonce), sectors);
  if (sink_) return sink_->write(first_stripe * kStripeBytes, std::as_bytes(std::span(sectors)));
  std::size_t piece = first_stripe / info_.piece_stripes;
  for (std::size_t at = 0; at < sectors.size(); at += piece_bytes(info_))
    upload(std::string_view(sectors).substr(at, piece_bytes(info_)), piece++);
}

void PackWriter::upload(std::string_view sectors, std::size_t piece) {
  SourcePtr copy = keeps_copies_ ? scratch_copy(sectors) : nullptr;
  {
    const std::scoped_lock lock(mutex_);
    pieces_[piece] = std::move(copy);
  }
  write_whole(*folder_->create(piece_name(id_, piece), Directory::Creation::Replace), sectors);
}

}  // namespace tensorkeep::store
