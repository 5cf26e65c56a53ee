#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "tensorkeep/context.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep::cli {
namespace {

using Json = nlohmann::ordered_json;

// Unlike Store's constructor, this never makes one.
Store existing_store(const Address& address) {
  const DirectoryPtr folder = address.as_folder();
  if (!address.step && Store::exists(*folder)) return Store(folder);
  return in_file(address.label(), []() -> Store { throw FormatError("it is not a store"); });
}

// In ASCII alone, so that it is safe on a terminal.
std::string finish(const Json& json) {
  return json.dump(2, ' ', true, Json::error_handler_t::replace) + "\n";
}

std::string log_json(const std::vector<StepInfo>& steps) {
  Json rows = Json::array();
  for (const StepInfo& step : steps) {
    rows.push_back({{"step", step.step},
                    {"metrics", nlohmann::json(step.metrics)},
                    {"logical_bytes", step.logical_bytes},
                    {"stored_bytes", step.stored_bytes},
                    {"damaged", !step.damage.empty()}});
  }
  return finish({{"steps", rows}});
}

std::string prune_json(const PruneReport& report) {
  return finish({{"removed", report.removed},
                 {"kept", report.kept},
                 {"bytes_before", report.bytes_before},
                 {"bytes_after", report.bytes_after}});
}

std::string step_list(const std::vector<std::int64_t>& steps) {
  return steps.empty()
             ? "no steps"
             : fmt::format("{} ({})", count_of(steps.size(), "step"), fmt::join(steps, ", "));
}

}  // namespace

int log(const Options& options) {
  const std::vector<StepInfo> steps = existing_store(options.input).log();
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
  options.print(options.json ? log_json(steps) : render_table(rows, ">>><", output_style()));
  return status;
}

int export_step(const Options& options) {
  if (!options.input.step) existing_store(options.input);
  return convert(options);
}

int prune(const Options& options) {
  const PruneReport report =
      existing_store(options.input).prune(options.retention, options.dry_run);
  options.print(
      options.json ? prune_json(report)
                   : fmt::format("{} {}, and {} {}: from {} to {}{}\n",
                                 options.dry_run ? "Would remove" : "Removed",
                                 step_list(report.removed), options.dry_run ? "keep" : "kept",
                                 step_list(report.kept), human_bytes(report.bytes_before),
                                 options.dry_run ? "about " : "", human_bytes(report.bytes_after)));
  return kFine;
}

}  // namespace tensorkeep::cli
