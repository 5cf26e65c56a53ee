#pragma once

#include <string>
#include <vector>

#include "tensorkeep/io.hpp"

namespace tensorkeep::cli {

/// Runs the command with these arguments, without the program's name, and returns its exit status.
/// It resolves every name before it reads or prints anything.
int run(const std::vector<std::string>& arguments, const UrlResolver& resolve_url);

}  // namespace tensorkeep::cli
