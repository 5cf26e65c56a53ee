#include "store/prune.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "store/check.hpp"
#include "store/compaction.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep::store {
namespace {

[[noreturn]] void refuse(std::int64_t step, std::string_view why) {
  throw CorruptError(fmt::format("pruning is refused, because step {} is damaged: {}", step, why),
                     "Restore its files, save over it, or prune by a rule that does not keep it");
}

std::set<std::int64_t> steps_to_keep(const Index& index, const Pruning& pruning) {
  const std::vector<Step>& steps = index.steps;
  const Retention& retention = pruning.retention;
  std::size_t last = retention.keep_last.value_or(retention.keep_best ? 1 : steps.size());
  std::set<std::int64_t> kept;
  if (const auto& rule = retention.keep_best) {
    const std::vector<std::int64_t> best = ranked(index, rule->metric, rule->goal);
    for (std::size_t i = 0; i < std::min(best.size(), rule->count); ++i) kept.insert(best[i]);
    // A misspelled metric must not cost the whole run.
    const auto has_metric = [&](const Step& step) { return step.metrics.contains(rule->metric); };
    if (std::ranges::none_of(steps, has_metric)) last = steps.size();
  }
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const std::int64_t number = steps[i].number;
    const bool is_above =
        number > steps.back().number || number > pruning.saved_step.value_or(number);
    const std::optional<Version1Step>& old = steps[i].version1;
    const bool is_unranked = retention.keep_best && old && !old->damage.empty();
    if (steps.size() - i <= last || is_above || is_unranked) kept.insert(number);
  }
  for (const std::int64_t number : pruning.unwanted) kept.erase(number);
  return kept;
}

std::uint64_t stored_bytes(const Index& index) {
  SizeCounter counter(index);
  std::uint64_t bytes = 0;
  for (const Step& step : index.steps) bytes += counter.add(step);
  return bytes;
}

/// One round of pruning, from one look at the store.
class Pruner {
 public:
  Pruner(const Folder& folder, const Pruning& pruning)
      : folder_(folder), pruning_(pruning), names_(folder.packs()->list()), index_(folder.read()) {
    require_whole_index(folder, names_, *index_);
    std::ranges::sort(names_);
    const std::set<std::int64_t> kept = steps_to_keep(*index_, pruning);
    Checker checker(folder, index_);
    for (const Step& step : index_->steps) {
      (kept.contains(step.number) ? report_.kept : report_.removed).push_back(step.number);
      // The steps to go may be the good ones.
      if (!kept.contains(step.number) ||
          (!pruning.is_thorough && has_its_files(folder, *index_, step, names_)))
        continue;
      if (const std::string cause = checker.damage_of(step); !cause.empty())
        refuse(step.number, cause);
    }
    report_.bytes_before = stored_bytes(*index_);
  }

  PruneReport foresee() {
    Index next = *index_;
    remove_steps(next);
    report_.bytes_after = bytes_after_compaction(folder_, next);
    return report_;
  }

  PruneReport run(Writer& writer) {
    report_.bytes_after = report_.bytes_before;
    // It neither makes a store, nor changes the version of one, for nothing.
    if (index_->sequence == 0 && report_.removed.empty()) return report_;
    const std::uint64_t fence = fence_past_abandoned();
    const auto change = [&](Index& next) {
      const bool moves_fence = std::exchange(next.fence, std::max(next.fence, fence)) < fence;
      return remove_steps(next) || moves_fence;
    };
    IndexPtr index =
        folder_.commit(index_->sequence > 0 ? index_ : folder_.read_for_writing(), change);
    after(fmt::format("pruning removed {}, but could not free all their space",
                      count_of(report_.removed.size(), "step")),
          [&] {
            remove_abandoned(*index);
            index = compact(folder_, writer, index,
                            pruning_.is_thorough ? ChainLimits::for_retention({index->steps.size()})
                                                 : writer.limits(),
                            pruning_.is_thorough);
          });
    report_.bytes_after = stored_bytes(*index);
    return report_;
  }

 private:
  /// Just those that were to go at the first look, and still are. A metric may have come since.
  bool remove_steps(Index& next) {
    const std::set<std::int64_t> kept = steps_to_keep(next, pruning_);
    const std::set<std::int64_t> doomed(report_.removed.begin(), report_.removed.end());
    const auto goes = [&](const Step& step) {
      return doomed.contains(step.number) && !kept.contains(step.number) && index_->find(step);
    };
    const bool has_removed = std::erase_if(next.steps, goes) > 0;
    std::erase_if(report_.removed, [&](std::int64_t number) { return next.find(number); });
    report_.kept.clear();
    for (const Step& step : next.steps) report_.kept.push_back(step.number);
    return has_removed;
  }

  std::uint64_t fence_past_abandoned() const {
    const auto long_ago = std::chrono::system_clock::now() - pruning_.patience;
    std::uint64_t fence = 0;
    for (const std::string& name : names_) {
      const std::optional<PackId> id = pack_named(name);
      if (id && !index_->packs.contains(*id) &&
          std::chrono::sys_seconds(std::chrono::seconds(id->nonce >> 32)) <= long_ago)
        fence = std::max(fence, id->born + 1);
    }
    return fence;
  }

  void remove_abandoned(const Index& index) const {
    std::vector<std::string> abandoned;
    std::ranges::copy_if(names_, std::back_inserter(abandoned), [&](const std::string& name) {
      const std::optional<PackId> id = pack_named(name);
      return id && id->born < index.fence && !index.packs.contains(*id) &&
             !index_->packs.contains(*id);
    });
    // The index may be another's, who has not synced it yet.
    if (!abandoned.empty()) folder_.steps().sync();
    folder_.remove_packs(abandoned);
    folder_.steps().remove_abandoned();
    folder_.packs()->remove_abandoned();
  }

  const Folder& folder_;
  const Pruning& pruning_;
  std::vector<std::string> names_;  ///< Of packs/.
  IndexPtr index_;
  PruneReport report_;
};

}  // namespace

std::vector<std::int64_t> ranked(const Index& index, const std::string& metric, Goal goal) {
  std::multimap<double, std::int64_t> by_value;
  for (const Step& step : index.steps) {
    const auto value = step.metrics.find(metric);
    if (value == step.metrics.end() || std::isnan(value->second)) continue;
    by_value.emplace(goal == Goal::Min ? value->second : -value->second, step.number);
  }
  std::vector<std::int64_t> order;
  for (const auto& [value, step] : by_value) order.push_back(step);
  return order;
}

std::uint64_t SizeCounter::add(const Step& step) {
  std::uint64_t bytes = 0;
  for (const Part& part : step.parts) {
    for (const PackId& id : part.needs)
      bytes += packs_.insert(id).second ? protected_size(index_.packs.at(id).size) : 0;
  }
  if (!step.version1) return bytes;
  for (const auto& [pack, size] : step.version1->pack_sizes)
    bytes += version1_packs_.insert(pack).second ? size : 0;
  return bytes;
}

PruneReport prune(const Folder& folder, Writer& writer, const Pruning& pruning) {
  Pruner pruner(folder, pruning);
  return pruning.is_dry_run ? pruner.foresee() : pruner.run(writer);
}

}  // namespace tensorkeep::store
