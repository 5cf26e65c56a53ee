#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/json.hpp"
#include "tensorkeep/report.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep {
namespace {

using Json = nlohmann::ordered_json;
using Status = Verdict::Status;

/// Whether they are of the files in a folder, and not of the address itself.
bool are_of_files(const std::vector<Verdict>& verdicts, const std::string& label) {
  return verdicts.size() > 1 || verdicts.front().location != label;
}

/// `subject` goes in front of each line of damage.
std::string describe_damage(const Verdict& verdict, std::string_view subject, Style style) {
  std::string out;
  for (const Damage& damage : verdict.damage) {
    std::vector<std::string> names;
    for (const std::string& name : damage.names) names.push_back(in_quotes(name));
    out += fmt::format("{}{} {}{}{}\n", subject, style.red("damaged:"), fmt::join(names, ", "),
                       names.empty() ? "" : ": ", damage.cause);
  }
  return out;
}

std::string describe(const Verdict& verdict, bool is_one_of_several, Style style) {
  const std::string subject = printable(verdict.location) + ": ";
  switch (verdict.status()) {
    case Status::Intact: return subject + style.green("intact") + "\n";
    case Status::NoChecksums:
      return subject + "no checksums, so its layout is sound but its data cannot be verified\n";
    case Status::NotChecked: return fmt::format("{}not checked: {}\n", subject, verdict.obstacle);
    default: return describe_damage(verdict, is_one_of_several ? subject : "", style);
  }
}

std::size_t count_with(const std::vector<Verdict>& verdicts, Status status) {
  return std::ranges::count(verdicts, status, &Verdict::status);
}

/// Says "intact" only if all are.
std::string summary(const std::string& path, const std::vector<Verdict>& verdicts, Style style) {
  std::vector<std::string> faults;
  for (const Status status : {Status::Damaged, Status::NotChecked, Status::NoChecksums}) {
    if (const std::size_t count = count_with(verdicts, status)) {
      faults.push_back(fmt::format("{} of {} {}{}", count, verdicts.size(),
                                   status == Status::NoChecksums ? "with " : "", name_of(status)));
    }
  }
  return fmt::format(
      "{}: {}\n", printable(path),
      faults.empty() ? style.green("intact") : fmt::format("{}", fmt::join(faults, ", ")));
}

}  // namespace

std::string render_verdicts(const std::vector<Verdict>& verdicts, const std::string& label,
                            Style style) {
  if (!are_of_files(verdicts, label)) return describe(verdicts.front(), false, style);
  std::string out;
  for (const Verdict& verdict : verdicts) {
    if (verdict.status() != Status::Intact) out += describe(verdict, true, style);
  }
  return out + summary(label, verdicts, style);
}

std::string verdicts_json(const std::vector<Verdict>& verdicts, const std::string& label) {
  const bool lists_files = are_of_files(verdicts, label);
  Json damage = Json::array();
  Json files = Json::array();
  bool has_checksums = true;
  for (const Verdict& verdict : verdicts) {
    for (const Damage& one : verdict.damage) {
      damage.push_back({{"names", one.names}, {"cause", one.cause}});
      if (lists_files) damage.back()["file"] = verdict.location;
    }
    files.push_back({{"file", verdict.location}, {"status", name_of(verdict.status())}});
    if (!verdict.obstacle.empty()) files.back()["cause"] = verdict.obstacle;
    has_checksums &= verdict.has_checksums && verdict.obstacle.empty();
  }
  Json out{{"damaged", !damage.empty()}, {"checksums", has_checksums}, {"damage", damage}};
  if (lists_files) out["files"] = files;
  return dump_json(out, 2) + "\n";
}

}  // namespace tensorkeep
