#pragma once

#include <string>
#include <vector>

#include "inspect/diff.hpp"
#include "inspect/outline.hpp"
#include "inspect/statistics.hpp"
#include "tensorkeep/file.hpp"

// Reports for a terminal. Whatever comes from a file is escaped.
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

/// Unless `everything` is set, repeated layers are folded and details are left out.
std::string render_tree(const Outline& outline, bool everything, Style style);

/// Totals by dtype, the classes and functions that are named, and the metadata.
std::string render_totals(const File& file, const Outline& outline, Style style);

/// "3 tensors with 4.1 kB of data; safetensors of 4.5 kB, with checksums".
std::string headline(const File& file, const Outline& outline);

/// "layers.0", or "layers (the rest)". It is escaped.
std::string label_of(const Share& share);
std::string contents_of(const Share& share);

std::string render_sizes(const File& file, const Outline& outline, Style style);

/// A heading, then a row for each tensor.
std::vector<Row> statistics_rows(const std::vector<Statistics>& all);
constexpr std::string_view kStatisticsAlignment = "<<>>>>>>";

std::string render_differences(const std::vector<Difference>& differences, Style style);

}  // namespace tensorkeep
