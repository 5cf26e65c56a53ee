#include "commands.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "api/locator.hpp"
#include "base/context.hpp"
#include "base/text.hpp"
#include "folders/sharded.hpp"
#include "json_report.hpp"
#include "report/html.hpp"
#include "terminal.hpp"

namespace tensorkeep::cli {
namespace {

namespace fs = std::filesystem;

template <class Action>
decltype(auto) about(const std::string& path, const Action& action) {
  return with_context([&] { return printable(path); }, action);
}

File open_input(const std::string& path, const Conversion& conversion) {
  return about(path, [&] {
    File file = open_unlabelled(path, true);
    convert(file.graph, conversion);
    return file;
  });
}

std::string report_on(const File& file, const Options& options) {
  const ProgressBar progress(options.html ? 2 * file.size : options.stats ? file.size : 0);
  if (options.html) return render_html_page(file, fs::path(options.path).filename().string());
  const Outline outline = outline_of(*file.graph.root());
  const auto statistics =
      options.stats ? statistics_of(*file.graph.root()) : std::vector<Statistics>();
  if (options.json) return show_json(file, outline, options.stats ? &statistics : nullptr);

  const Style style = output_style();
  std::string out =
      options.sizes ? render_sizes(file, outline, style) : render_tree(outline, options.all, style);
  if (options.stats)
    out +=
        fmt::format("\n{}", render_table(statistics_rows(statistics), kStatisticsAlignment, style));
  return out + "\n" +
         (options.sizes ? headline(file, outline) + "\n" : render_totals(file, outline, style));
}

std::vector<fs::path> write_output(File& file, const Options& options) {
  fs::path path = options.other_path;
  const bool is_folder = fs::is_directory(path) || !path.has_filename() ||
                         (options.max_shard_size > 0 && !path.has_extension());
  Format format = is_folder ? Format::Safetensors : format_for(path);
  if (!options.format.empty())
    format = options.format == "torch" ? Format::TorchZip : Format::Safetensors;
  if (format == Format::Safetensors && has_arrays_for_weights(file.root())) {
    throw FormatError(
        "its weights are NumPy arrays, which no other reader of safetensors would find. Add "
        "--weights to make them tensors");
  }
  if (is_folder) {
    create_folders(path);
    path /= format == Format::Safetensors ? "model.safetensors" : "pytorch_model.bin";
  }
  const ProgressBar progress(file.size);
  if (options.max_shard_size > 0)
    return write_sharded(file.graph, path, format, options.max_shard_size, file.metadata);
  write_file(*file.graph.root(), format, [&] { return open_sink(path); }, file.metadata);
  return {path};
}

}  // namespace

int show(const Options& options) {
  const File file = open_input(options.path, {});
  const std::string report = about(options.path, [&] { return report_on(file, options); });
  options.html && !options.html->empty() ? write_whole_file(*options.html, report) : print(report);
  return kFine;
}

int diff(const Options& options) {
  const File before = open_input(options.path, options.conversion);
  const File after = open_input(options.other_path, options.conversion);
  const std::vector<Difference> differences = [&] {
    const ProgressBar progress(before.size + after.size);
    return tensorkeep::diff(*before.graph.root(), *after.graph.root());
  }();
  print(options.json ? diff_json(differences) : render_differences(differences, output_style()));
  return differences.empty() ? kFine : kDiffersOrDamaged;
}

int convert(const Options& options) {
  File file = open(options.path);
  ConversionReport report;
  const std::vector<fs::path> written = about(options.path, [&] {
    if (file.format == Format::TorchScript && !options.conversion.weights) {
      throw FormatError(
          "it is a TorchScript archive, whose code cannot be converted. Add --weights");
    }
    report = convert(file.graph, options.conversion);
    return write_output(file, options);
  });
  if (options.json) {
    print(convert_json(written, report));
  } else if (!report.kept_exact.empty()) {
    print(fmt::format("Left uncast, as quantized codes or their scales: {}, such as {}\n",
                      count_of(report.kept_exact.size(), "tensor"),
                      in_quotes(report.kept_exact.front())));
  }
  return kFine;
}

}  // namespace tensorkeep::cli
