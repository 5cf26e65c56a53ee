#include "store/pack.hpp"

#include <cstdlib>

#include <fmt/format.h>

#include "io/parallel.hpp"
#include "store/codec/record.hpp"

namespace tensorkeep::store {
namespace {

/// The pieces of a pack as one file. What a piece lacks at its end reads as zeros, which no sector
/// is, so parity may make up for it.
class JoinedPieces final : public Source {
 public:
  JoinedPieces(const PackId& id, const PackInfo& info, PieceOpener open)
      : size_(protected_size(info.size)),
        piece_bytes_(piece_bytes(info)),
        open_(std::move(open)),
        access_(piece(piece_count(info) - 1)->access()) {
    // Then its table is gone, and its size may be a lie.
    const std::size_t last = piece_count(info) - 1;
    if (last * piece_bytes_ + piece(last)->size() + kStripeBytes < size_)
      throw CorruptError(fmt::format("packs/{} is truncated", piece_name(id, last)));
    // On a disk, an open file outlives its removal.
    for (std::size_t i = 0; access_ == Access::Parallel && i < piece_count(info); ++i) piece(i);
  }

  std::uint64_t size() const override { return size_; }
  Access access() const override { return access_; }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    const SourcePtr source = piece(offset / piece_bytes_);
    offset %= piece_bytes_;
    out = out.first(std::min<std::uint64_t>(out.size(), piece_bytes_ - offset));
    if (offset >= source->size()) {
      std::ranges::fill(out, std::byte{0});
      return out.size();
    }
    out = out.first(std::min<std::uint64_t>(out.size(), source->size() - offset));
    source->read(offset, out);
    return out.size();
  }

  SourcePtr piece(std::size_t number) const {
    std::unique_lock lock(mutex_);
    if (const auto found = pieces_.find(number); found != pieces_.end()) return found->second;
    lock.unlock();
    const SourcePtr source = open_(number);
    lock.lock();
    return pieces_.try_emplace(number, source).first->second;
  }

  std::uint64_t size_;
  std::uint64_t piece_bytes_;
  PieceOpener open_;
  mutable std::mutex mutex_;
  mutable std::map<std::size_t, SourcePtr> pieces_;
  Access access_;
};

}  // namespace

std::string piece_name(const PackId& id, std::size_t piece) {
  return fmt::format("{:010}-{:016x}-{}.pack", id.born, id.nonce, piece);
}

std::uint64_t piece_bytes(const PackInfo& info) {
  return info.piece_stripes > 0 ? info.piece_stripes * kStripeBytes : protected_size(info.size);
}

std::size_t piece_count(const PackInfo& info) {
  return (protected_size(info.size) - 1) / piece_bytes(info) + 1;
}

std::optional<PackId> pack_named(const std::string& name) {
  char* rest = nullptr;
  const auto next = [&](int base) {
    return *rest == '-' ? std::strtoull(rest + 1, &rest, base) : 0;
  };
  const PackId id{std::strtoull(name.c_str(), &rest, 10), next(16)};
  return piece_name(id, next(10)) == name ? std::optional(id) : std::nullopt;
}

PieceOpener pieces_in(DirectoryPtr packs, const PackId& id) {
  return [packs = std::move(packs), id](std::size_t piece) {
    try {
      return packs->open(piece_name(id, piece));
    } catch (const std::filesystem::filesystem_error& error) {
      if (!is_missing(error)) throw;
      throw CorruptError(fmt::format("packs/{} is missing", piece_name(id, piece)));
    }
  };
}

ProtectedFile open_content(const PackId& id, const PackInfo& info, PieceOpener open) {
  return {std::make_shared<JoinedPieces>(id, info, std::move(open)), info.size,
          static_cast<std::uint32_t>(id.nonce)};
}

Pack::Pack(const PackId& id, const PackInfo& info, PieceOpener open, std::optional<Table> table)
    : id_(id), piece_bytes_(piece_bytes(info)), content_(open_content(id, info, std::move(open))) {
  if (table) {
    table_ = std::move(*table);
    return;
  }
  // No size is believed before its bytes have been read.
  std::string bytes;
  std::string some;
  for (std::uint64_t at = info.records_size; at < info.size; at += kChunkBytes) {
    read(at, std::min<std::uint64_t>(kChunkBytes, info.size - at), some);
    bytes += some;
  }
  table_ = parse_table(bytes, info.records_size);
}

void Pack::read(std::uint64_t offset, std::uint64_t count, std::string& out) const {
  if (content_.read(offset, count, out)) return;
  const std::size_t piece = offset / kStripeContent * kStripeBytes / piece_bytes_;
  throw CorruptError(fmt::format("packs/{} is truncated, or has more damage than its parity mends",
                                 piece_name(id_, piece)));
}

std::optional<Link> OpenPacks::link_to(const RecordRef& ref) const {
  const auto pack = find(ref.pack);
  if (pack == end() || ref.number >= pack->second->table().records.size()) return std::nullopt;
  return Link{ref, pack->second.get(), &pack->second->table().records[ref.number]};
}

Chain OpenPacks::chain_of(const RecordRef& ref) const {
  Chain chain;
  for (std::optional<RecordRef> next = ref; next; next = chain.back().record->base) {
    const std::optional<Link> link = link_to(*next);
    if (!link || chain.size() == kLongestChain) return {};
    chain.push_back(*link);
  }
  std::ranges::reverse(chain);
  return chain;
}

Chain OpenPacks::required_chain_of(const RecordRef& ref) const {
  Chain chain = chain_of(ref);
  if (chain.empty()) throw CorruptError("its manifest names a record that its packs lack");
  return chain;
}

OpenPacks open_packs(const DirectoryPtr& folder, const PackInfos& infos,
                     const std::set<PackId>& ids, const OpenPacks& known) {
  OpenPacks packs;
  std::vector<PackId> others;
  for (const PackId& id : ids) {
    const auto found = known.find(id);
    packs[id] = found == known.end() ? nullptr : found->second;
    if (found == known.end()) others.push_back(id);
  }
  parallel_for(others.size(), worker_count(Access::Latent), [&](std::size_t i, Buffer&) {
    const PackId& id = others[i];
    packs.at(id) = std::make_shared<Pack>(id, infos.at(id), pieces_in(folder, id));
  });
  return packs;
}

void decode(const Link& link, std::string_view record, std::span<std::byte> chunk) {
  (link.record->base ? apply_difference : decode_whole)(record, chunk);
}

}  // namespace tensorkeep::store
