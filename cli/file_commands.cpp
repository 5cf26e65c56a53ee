#include <algorithm>

#include "commands.hpp"
#include "tensorkeep/context.hpp"

namespace tensorkeep::cli {
namespace {

File open_converted(const Address& address, const Conversion& conversion) {
  File file = open(address);
  in_file(address.label(), [&] { convert(file.graph, conversion); });
  return file;
}

int print_report(const Options& options, const ConversionReport& report) {
  options.print(options.json ? conversion_json(report) : render_conversion(report));
  return kFine;
}

}  // namespace

int show(const Options& options) {
  const File file = open(options.input);
  const std::string report = in_file(options.input.label(), [&] {
    if (options.html)
      return render_html_page(file,
                              std::filesystem::path(options.input.label()).filename().string());
    return options.json ? file_json(file, options.show)
                        : render_file(file, options.show, output_style());
  });
  if (const Address& page = options.other; page.folder) {
    write_whole(*page.folder->create(page.name, Directory::Creation::Replace), report);
  } else {
    options.print(report);
  }
  return kFine;
}

int verify(const Options& options) {
  const bool is_one = options.inputs.size() == 1;
  const std::vector<Verdict> verdicts =
      is_one ? verify(options.inputs.front()) : verify_all(options.inputs);
  const std::string label = is_one ? options.inputs.front().label() : "all";
  options.print(options.json ? verdicts_json(verdicts, label)
                             : render_verdicts(verdicts, label, output_style()));
  const auto has = [&](Verdict::Status status) {
    return std::ranges::count(verdicts, status, &Verdict::status) > 0;
  };
  if (has(Verdict::Status::Damaged)) return kDiffersOrDamaged;
  return has(Verdict::Status::NotChecked) ? kFailed : kFine;
}

int diff(const Options& options) {
  const Conversion part{.key = options.conversion.key, .weights = options.conversion.weights};
  File before = open_converted(options.input, part);
  File after = open_converted(options.other, part);
  select_in_both(before.graph, after.graph, options.conversion.selection);
  const std::vector<Difference> differences = diff(before.root(), after.root());
  options.print(options.json ? differences_json(differences)
                             : render_differences(differences, output_style()));
  return differences.empty() ? kFine : kDiffersOrDamaged;
}

int convert(const Options& options) {
  return print_report(options, convert(options.input, options.other, options.conversion,
                                       options.output, options.reading));
}

int average(const Options& options) {
  return print_report(options,
                      average(options.inputs, options.other, options.conversion, options.output));
}

}  // namespace tensorkeep::cli
