#pragma once

#include <string>
#include <vector>

#include "inspect/outline.hpp"
#include "inspect/statistics.hpp"
#include "tensorkeep/file.hpp"
#include "tensorkeep/inspect.hpp"
#include "tensorkeep/report.hpp"

// Reports for a terminal. Whatever comes from a file is escaped.
namespace tensorkeep {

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

}  // namespace tensorkeep
