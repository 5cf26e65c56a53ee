#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "tensorkeep/context.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep::cli {
namespace {

using Json = nlohmann::ordered_json;

bool is_file(const Address& address) {
  const auto status = address.name.empty() ? std::nullopt : address.folder->status(address.name);
  return status && status->kind != Directory::Status::Kind::Folder;
}

Store existing_store(const Address& address) {
  const DirectoryPtr folder = address.as_folder();
  if (!address.step && Store::exists(*folder)) return Store(folder);
  return in_file(address.label(), [&]() -> Store {
    throw FormatError(address.step ? "it is one step, and not a store" : "it is not a store");
  });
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

/// One that the command may make. A slip in the arguments must not make it of a checkpoint.
Store target_store(const Address& address) {
  const DirectoryPtr folder = address.as_folder();
  const auto is_foreign = [](const std::string& name) {
    return !name.starts_with('.') && name != "steps" && name != "packs" && name != "lost+found";
  };
  if (address.step || is_file(address) ||
      (!Store::exists(*folder) && std::ranges::any_of(folder->list(), is_foreign))) {
    throw PathError("the last argument must be a store, or a new or empty folder", address.label(),
                    std::errc::invalid_argument);
  }
  return Store(folder);
}

int print_arrivals(const Options& options, const char* verb, const CopyReport& report) {
  if (options.json) {
    options.print(finish({{"copied", report.copied},
                          {"present", report.present},
                          {"skipped", report.skipped},
                          {"bytes", report.bytes},
                          {"latest", report.latest}}));
    return kFine;
  }
  std::string text =
      fmt::format("{} {} in {}\n", verb, step_list(report.copied), human_bytes(report.bytes));
  if (!report.present.empty()) text += fmt::format("The store had {}\n", step_list(report.present));
  if (!report.copied.empty() && report.copied.back() != report.latest)
    text += fmt::format("Its latest step is still {}\n", report.latest);
  for (const std::string& name : report.skipped)
    text += fmt::format("Left out {}, whose name has no step\n", printable(name));
  options.print(text);
  return kFine;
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

int import_run(const Options& options) {
  Store store = target_store(options.other);
  return print_arrivals(options, "Imported",
                        import_steps(options.inputs, store, options.overwrite));
}

int copy(const Options& options) {
  const Store source = existing_store({options.input.folder, options.input.name});
  Store target = target_store(options.other);
  return print_arrivals(options, "Copied",
                        target.copy_from(source, options.input.step, options.overwrite));
}

int repair(const Options& options) {
  in_file(options.input.label(), [&] {
    if (!is_file(options.input)) return;
    throw FormatError("it is a file, and only a store has the parity to repair it with",
                      "Recover the tensors that are whole with `tensorkeep convert --salvage`");
  });
  // Its marker may be what is lost.
  Store store(options.input.as_folder());
  if (options.input.step || store.steps().empty()) existing_store(options.input);
  const RepairReport report = store.repair();
  std::string text = report.repaired.empty() && report.lost.empty() ? "Nothing needs repair\n" : "";
  for (const std::string& name : report.repaired) text += fmt::format("Repaired {}\n", name);
  Json lost = Json::array();
  for (const StepDamage& damage : report.lost) {
    text += fmt::format("Step {} is beyond repair: {}\n", damage.step, damage.cause);
    lost.push_back({{"step", damage.step}, {"cause", damage.cause}});
  }
  options.print(options.json ? finish({{"repaired", report.repaired}, {"lost", lost}}) : text);
  return report.lost.empty() ? kFine : kDiffersOrDamaged;
}

}  // namespace tensorkeep::cli
