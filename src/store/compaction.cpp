#include "store/compaction.hpp"

#include "store/open_part.hpp"
#include "store/version1/steps.hpp"

namespace tensorkeep::store {
namespace {

using PackBytes = std::map<PackId, std::uint64_t>;

/// Rewriting less would free no more than the new pack's parity takes.
constexpr std::uint64_t kNegligible = 4 * kSectorBytes;

/// The bytes of records that some step needs.
PackBytes used_bytes(const Folder& folder, const Index& index, const OpenPacks& known) {
  std::map<PackId, std::vector<bool>> is_counted;
  PackBytes used;
  OpenPacks open;
  for (const Step& step : index.steps) {
    for (const Part& part : step.parts) {
      open.insert(known.begin(), known.end());
      const OpenPart opened(folder, index, part, open);
      open = opened.packs();
      used.try_emplace(part.pack, 0);
      for (const Link& link : opened.links()) {
        std::vector<bool>& counted = is_counted[link.ref.pack];
        counted.resize(link.pack->table().records.size());
        if (!counted[link.ref.number]) used[link.ref.pack] += link.record->size;
        counted[link.ref.number] = true;
      }
    }
  }
  return used;
}

struct Totals {
  std::uint64_t plain = 0;
  std::uint64_t stored = 0;

  bool is_too_large() const { return stored > plain + plain / 64 + kNegligible; }
};

Totals totals_of(const Index& index) {
  Totals totals;
  for (const Step& step : index.steps) totals.plain += step.version1 ? 0 : step.plain_bytes();
  for (const auto& [id, info] : index.packs) totals.stored += info.records_size;
  return totals;
}

Totals version1_totals_of(const Index& index) {
  Totals totals;
  std::set<std::uint64_t> counted;
  for (const Step& step : index.steps) {
    if (!step.version1) continue;
    totals.plain += step.plain_bytes();
    for (const auto& [pack, size] : step.version1->pack_sizes)
      totals.stored += counted.insert(pack).second ? size : 0;
  }
  return totals;
}

/// One round, which is one commit.
class Compaction {
 public:
  Compaction(const Folder& folder, Writer& writer, IndexPtr index, const ChainLimits& limits,
             bool is_thorough)
      : folder_(folder), writer_(writer), before_(std::move(index)), limits_(limits) {
    converts_ = version1_totals_of(*before_).is_too_large();
    Totals totals = totals_of(*before_);
    if (!is_thorough && !totals.is_too_large()) return;
    const PackBytes used = used_bytes(folder, *before_, writer.known_packs());
    for (const std::uint64_t tolerated_percent : {25, 1}) {
      for (const auto& [id, bytes] : used) {
        const std::uint64_t size = before_->packs.at(id).records_size;
        if (size - bytes > kNegligible + size * tolerated_percent / 100 &&
            doomed_.insert(id).second)
          totals.stored -= size - bytes;
      }
      if (!totals.is_too_large()) return;
    }
    // So it is the bases that cost more than they save.
    shortens_chains_ = true;
    limits_.value_share = limits_.chunk_share = 1;
  }

  /// Null if there was nothing to do.
  IndexPtr run() {
    if (doomed_.empty() && !shortens_chains_ && !converts_) return nullptr;
    Index after = *before_;
    try {
      for (std::size_t i = 0; i < after.steps.size(); ++i) rewrite(after, i);
    } catch (const std::runtime_error&) {
      folder_.commit(before_, [](Index&) { return false; }, added_);
      throw;
    }
    if (added_.empty()) return nullptr;
    return folder_.commit(before_, std::bind_front(&Compaction::replace_steps, this, after),
                          added_);
  }

 private:
  bool is_affected(const Part& part) const {
    return (shortens_chains_ && part.read_bytes > part.plain_bytes) ||
           std::ranges::any_of(part.needs, [&](const PackId& id) { return doomed_.contains(id); });
  }

  void rewrite(Index& index, std::size_t position) {
    Step& step = index.steps[position];
    if (step.version1 && converts_) {
      step.parts = {write(index, position, "",
                          version1::as_new_value(folder_.steps(), *folder_.packs(), step))};
      step.version1.reset();
    }
    for (Part& part : step.parts) {
      if (!is_affected(part)) continue;
      const auto opened = std::make_shared<OpenPart>(folder_, index, part, writer_.known_packs());
      part = write(index, position, part.name, as_new_value(opened));
    }
  }

  /// It builds on the step before, and shares what it can with its old self.
  Part write(Index& index, std::size_t position, const std::string& name, NewValue value) {
    std::vector<const Part*> parts;
    for (std::size_t i = position - std::min<std::size_t>(position, 1); i <= position; ++i) {
      if (const Part* part = index.steps[i].part(name)) parts.push_back(part);
    }
    ChainLimits limits = limits_;
    if (parts.size() < 2 && !index.steps[position].version1) limits.worthwhile = 0;
    const History history(folder_, index, parts, writer_.known_packs(), doomed_);
    const WrittenPart written =
        write_part(folder_, index.sequence, name, std::move(value), history, limits);
    writer_.remember(written);
    index.packs[written.part.pack] = added_[written.part.pack] = written.info;
    return written.part;
  }

  bool replace_steps(const Index& after, Index& next) const {
    bool has_replaced = false;
    for (Step& step : next.steps) {
      const Step* old = before_->find(step);
      const auto is_stored_as = [&](const Step& other) {
        return std::ranges::equal(step.parts, other.parts, {}, &Part::pack, &Part::pack);
      };
      if (!old || !is_stored_as(*old) || is_stored_as(*after.find(step))) continue;
      step.parts = after.find(step)->parts;
      step.version1.reset();
      has_replaced = true;
    }
    return has_replaced;
  }

  const Folder& folder_;
  Writer& writer_;
  IndexPtr before_;
  ChainLimits limits_;
  std::set<PackId> doomed_;
  bool shortens_chains_ = false;
  bool converts_ = false;  ///< The steps of version 1.
  PackInfos added_;
};

}  // namespace

IndexPtr compact(const Folder& folder, Writer& writer, IndexPtr index, const ChainLimits& limits,
                 bool is_thorough) {
  // A step that is stored anew leaves its old records behind in other packs.
  constexpr int kMostRounds = 3;
  for (int round = 0; round < kMostRounds; ++round) {
    try {
      const IndexPtr next = Compaction(folder, writer, index, limits, is_thorough).run();
      if (!next) break;
      index = next;
    } catch (const std::runtime_error&) {
      const IndexPtr newest = folder.read();
      if (newest->sequence == index->sequence) throw;
      return newest;
    }
  }
  return index;
}

std::uint64_t bytes_after_compaction(const Folder& folder, const Index& index) {
  Totals totals = version1_totals_of(index);
  totals.plain += totals_of(index).plain;
  std::uint64_t overhead = 0;
  for (const auto& [id, used] : used_bytes(folder, index, {})) {
    const PackInfo& info = index.packs.at(id);
    totals.stored += used < info.records_size / 4 * 3 ? used : info.records_size;
    overhead += protected_size(info.size - info.records_size + used) - used;
  }
  return std::min(totals.stored, totals.plain) + overhead;
}

}  // namespace tensorkeep::store
