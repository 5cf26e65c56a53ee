#include <fmt/format.h>
#include <fmt/ranges.h>

#include "api/locator.hpp"
#include "base/text.hpp"
#include "commands.hpp"
#include "json_report.hpp"
#include "terminal.hpp"

namespace tensorkeep::cli {
namespace {

// Unlike Store's constructor, this never makes one.
Store existing_store(const std::string& path) {
  if (!Store::exists(path)) throw FormatError(printable(path) + ": it is not a store");
  return Store(path);
}

std::string step_list(const std::vector<std::int64_t>& steps) {
  return steps.empty()
             ? "no steps"
             : fmt::format("{} ({})", count_of(steps.size(), "step"), fmt::join(steps, ", "));
}

}  // namespace

int log(const Options& options) {
  const std::vector<StepInfo> steps = existing_store(options.path).log();
  std::vector<Row> rows{{"step", "logical", "stored", "metrics"}};
  std::uint64_t logical = 0;
  std::uint64_t stored = 0;
  int status = kFine;
  for (const StepInfo& step : steps) {
    std::string metrics = step.damage;
    for (const auto& [name, value] : step.metrics)
      metrics += fmt::format("{}={:.6g} ", printable(name), value);
    rows.push_back({std::to_string(step.step), human_bytes(step.logical_bytes),
                    human_bytes(step.stored_bytes), metrics});
    logical += step.logical_bytes;
    stored += step.stored_bytes;
    if (!step.damage.empty()) status = kDiffersOrDamaged;
  }
  rows.push_back({"all", human_bytes(logical), human_bytes(stored)});
  print(options.json ? log_json(steps) : render_table(rows, ">>><", output_style()));
  return status;
}

int export_step(const Options& options) {
  if (!locate_store(options.path)) existing_store(options.path);
  return convert(options);
}

int prune(const Options& options) {
  const PruneReport report = existing_store(options.path).prune(options.retention, options.dry_run);
  print(options.json
            ? prune_json(report)
            : fmt::format("{} {}, and {} {}: from {} to {}{}\n",
                          options.dry_run ? "Would remove" : "Removed", step_list(report.removed),
                          options.dry_run ? "keep" : "kept", step_list(report.kept),
                          human_bytes(report.bytes_before), options.dry_run ? "about " : "",
                          human_bytes(report.bytes_after)));
  return kFine;
}

}  // namespace tensorkeep::cli
