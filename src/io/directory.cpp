#include <algorithm>

#include <fmt/format.h>

#include "tensorkeep/io.hpp"

namespace tensorkeep {

std::unique_ptr<Lock> Directory::lock(const std::string& /*name*/, Locking locking) const {
  if (locking == Locking::Shared) return std::make_unique<Lock>();
  throw PathError("changing it takes locks, which only a local or shared file system has",
                  location(""), std::errc::not_supported);
}

bool is_inside_folder(std::string_view name) {
  const std::filesystem::path path(name);
  return !name.empty() && name.find('\0') == std::string_view::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

std::string Address::label() const {
  return step ? fmt::format("{}@{}", folder->location(""), *step) : folder->location(name);
}

}  // namespace tensorkeep
