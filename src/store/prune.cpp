#include "store/prune.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "store/repack.hpp"
#include "tensorkeep/io.hpp"

namespace tensorkeep::store {
namespace {

KeptStep read_step(const Folder& folder, const StepFile& file) {
  try {
    std::string bytes = folder.read(file).value_or("");
    Manifest manifest = parse_manifest(bytes);
    return {file, std::move(bytes), std::move(manifest)};
  } catch (const CorruptError& error) {
    refuse_to_prune(file.step, error.description());
  }
}

std::vector<KeptStep> steps_to_keep(const Folder& folder, const Retention& retention) {
  const std::vector<StepFile> files = folder.step_files();
  std::size_t last = retention.keep_last.value_or(retention.keep_best ? 1 : files.size());
  std::vector<std::int64_t> best;
  if (const auto& rule = retention.keep_best) {
    std::vector<StepInfo> steps;
    for (const StepFile& file : files)
      steps.push_back({file.step, read_step(folder, file).manifest.metrics});
    best = ranked(steps, rule->metric, rule->goal);
    best.resize(std::min(best.size(), rule->count));
    // A misspelled metric must not cost the whole run.
    const auto has_metric = [&](const StepInfo& step) {
      return step.metrics.contains(rule->metric);
    };
    if (std::ranges::none_of(steps, has_metric)) last = files.size();
  }
  std::vector<KeptStep> kept;
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (files.size() - i <= last || std::ranges::count(best, files[i].step) > 0)
      kept.push_back(read_step(folder, files[i]));
  }
  return kept;
}

void require_data(const std::vector<KeptStep>& kept, const std::map<PackId, std::uint64_t>& sizes) {
  for (const KeptStep& step : kept) {
    for (const Location& location : step.manifest.locations()) {
      const auto size = sizes.find(location.pack);
      if (size != sizes.end() && location.offset + location.size <= size->second) continue;
      refuse_to_prune(step.file.step,
                      fmt::format("packs/{:016x}.pack is missing or truncated", location.pack));
    }
  }
}

std::uint64_t size_on_disk(const Folder& folder) {
  std::uint64_t bytes = 0;
  for (const auto& [pack, size] : folder.pack_sizes()) bytes += size;
  for (const StepFile& file : folder.all_step_files()) {
    bytes += folder.steps().status(Folder::name_of(file)).value_or(Directory::Status{}).size;
  }
  return bytes;
}

// Call it under the store's lock.
void collect_packs(const Folder& folder) {
  std::map<PackId, std::uint64_t> unused = folder.pack_sizes();
  for (const StepFile& file : folder.step_files()) {
    for (const PackId pack : read_step(folder, file).manifest.packs()) unused.erase(pack);
  }
  // Or a power loss could bring back a manifest, of this prune or a killed one, without its packs.
  if (!unused.empty()) folder.steps().sync();
  for (const auto& [pack, size] : unused) {
    const std::string name = Folder::name_of(pack);
    if (const auto unread = folder.packs().lock(name, Directory::Locking::TryExclusive))
      folder.packs().remove(name);
  }
  folder.steps().remove_abandoned();
  folder.packs().remove_abandoned();
}

}  // namespace

void refuse_to_prune(std::int64_t step, std::string_view why) {
  throw CorruptError(fmt::format("pruning is refused, because step {} is damaged: {}", step, why),
                     "Restore it, save over it or delete its file in steps/");
}

std::vector<std::int64_t> ranked(const std::vector<StepInfo>& steps, const std::string& metric,
                                 Goal goal) {
  std::multimap<double, std::int64_t> by_value;
  for (const StepInfo& step : steps) {
    const auto value = step.metrics.find(metric);
    if (value == step.metrics.end() || std::isnan(value->second)) continue;
    by_value.emplace(goal == Goal::Min ? value->second : -value->second, step.step);
  }
  std::vector<std::int64_t> order;
  for (const auto& [value, step] : by_value) order.push_back(step);
  return order;
}

PruneReport prune(const Folder& folder, const Retention& retention, bool dry_run) {
  PruneReport report;
  std::optional<Repack> repack;
  {
    const std::unique_ptr<Lock> lock = folder.lock();
    std::vector<KeptStep> kept = steps_to_keep(folder, retention);
    require_data(kept, folder.pack_sizes());
    report.bytes_before = size_on_disk(folder);
    std::set<StepFile> keep;
    for (const KeptStep& step : kept) keep.insert(step.file);
    for (const StepFile& file : folder.step_files()) {
      auto& steps = keep.contains(file) ? report.kept : report.removed;
      steps.push_back(file.step);
    }
    repack.emplace(folder, std::move(kept));
    report.bytes_after = repack->expected_bytes();
    if (dry_run) return report;
    // Oldest first, so that a replaced manifest never outlives its replacement.
    for (const StepFile& file : folder.all_step_files()) {
      if (!keep.contains(file)) folder.steps().remove(Folder::name_of(file));
    }
    collect_packs(folder);
  }
  if (repack->is_needed()) repack->run();
  repack.reset();
  const std::unique_ptr<Lock> lock = folder.lock();
  collect_packs(folder);
  report.bytes_after = size_on_disk(folder);
  return report;
}

}  // namespace tensorkeep::store
