#pragma once

#include <string>
#include <string_view>

#include "tensorkeep/file.hpp"

// HTML with a size map, the tree, statistics and histograms. It has no script and fetches nothing,
// and whatever comes from the file stays text. It reads all tensor data twice.
namespace tensorkeep {

/// An element that styles nothing outside itself, for another's page.
std::string render_html(const File& file);

std::string render_html_page(const File& file, std::string_view title);

}  // namespace tensorkeep
