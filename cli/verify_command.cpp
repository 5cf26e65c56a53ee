#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "api/locator.hpp"
#include "api/verify_path.hpp"
#include "base/context.hpp"
#include "base/text.hpp"
#include "commands.hpp"
#include "json_report.hpp"
#include "terminal.hpp"

namespace tensorkeep::cli {
namespace {

namespace fs = std::filesystem;
using Status = Verdict::Status;

/// For the progress bar, so an estimate will do.
std::uint64_t bytes_under(const fs::path& path) {
  const std::optional<StoreLocator> store = locate_store(path);
  std::error_code failed;
  const auto size_of = [&](const fs::path& file) {
    const std::uintmax_t size = fs::file_size(file, failed);
    return failed ? 0 : size;
  };
  std::uint64_t bytes = size_of(path);
  const auto options = fs::directory_options::skip_permission_denied;
  for (const auto& entry :
       fs::recursive_directory_iterator(store ? store->folder : path, options, failed)) {
    bytes += size_of(entry.path());
  }
  return bytes;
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
  const std::string subject = printable(verdict.path.string()) + ": ";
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

int verify(const Options& options) {
  const std::vector<Verdict> verdicts =
      with_context([&] { return printable(options.path); },
                   [&] {
                     const ProgressBar progress(bytes_under(options.path));
                     return verify_path(options.path);
                   });
  const bool lists_files = verdicts.size() > 1 || verdicts.front().path != options.path;
  const Style style = output_style();
  if (options.json) {
    print(verify_json(verdicts, lists_files));
  } else {
    for (const Verdict& verdict : verdicts) {
      if (!lists_files || verdict.status() != Status::Intact)
        print(describe(verdict, lists_files, style));
    }
    if (lists_files) print(summary(options.path, verdicts, style));
  }
  if (count_with(verdicts, Status::Damaged) > 0) return kDiffersOrDamaged;
  return count_with(verdicts, Status::NotChecked) > 0 ? kFailed : kFine;
}

}  // namespace tensorkeep::cli
