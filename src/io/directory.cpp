#include <algorithm>

#include <fmt/format.h>

#include "tensorkeep/io.hpp"

namespace tensorkeep {

bool is_inside_folder(std::string_view name) {
  const std::filesystem::path path(name);
  return !name.empty() && name.find('\0') == std::string_view::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

std::string Address::label() const {
  if (step == kLatestStep) return folder->location("");
  return step ? fmt::format("{}@{}", folder->location(""), *step) : folder->location(name);
}

}  // namespace tensorkeep
