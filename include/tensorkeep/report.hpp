#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/convert.hpp"
#include "tensorkeep/inspect.hpp"

// What the command prints, as text, HTML and JSON. Whatever comes from a file stays text in each.
// docs/reference.md lists the fields of the JSON.
namespace tensorkeep {

/// Adds colour, or does not.
struct Style {
  bool colour = false;

  std::string bold(std::string_view text) const { return paint("1", text); }
  std::string faint(std::string_view text) const { return paint("2", text); }
  std::string red(std::string_view text) const { return paint("31", text); }
  std::string green(std::string_view text) const { return paint("32", text); }
  std::string paint(std::string_view code, std::string_view text) const;
};

using Row = std::vector<std::string>;

/// Aligned columns under a heading, which is the first row. `alignment` has '<' or '>' for each.
std::string render_table(const std::vector<Row>& rows, std::string_view alignment, Style style);

struct ShowOptions {
  bool all = false;    ///< Fold no layers, and hide no settings.
  bool sizes = false;  ///< Say where the bytes go, in place of the tree.
  bool stats = false;  ///< Add statistics, for which all tensor data is read.
};

std::string render_file(const File& file, const ShowOptions& options, Style style);
std::string file_json(const File& file, const ShowOptions& options);

/// A size map, the tree, statistics and histograms, as an element that styles nothing outside
/// itself. It has no script and fetches nothing. For statistics it reads all data twice.
std::string render_html(const File& file, bool with_statistics = true);
std::string render_html_page(const File& file, std::string_view title);

std::string render_differences(const std::vector<Difference>& differences, Style style);
std::string differences_json(const std::vector<Difference>& differences);

/// `label` is that of the address that was verified.
std::string render_verdicts(const std::vector<Verdict>& verdicts, const std::string& label,
                            Style style);
std::string verdicts_json(const std::vector<Verdict>& verdicts, const std::string& label);

/// Empty if there is nothing to tell.
std::string render_conversion(const ConversionReport& report);
std::string conversion_json(const ConversionReport& report);

}  // namespace tensorkeep
