#include "store/folder.hpp"

#include <algorithm>
#include <cstdlib>

#include <fmt/format.h>

#include "base/text.hpp"
#include "io/posix/local_directory.hpp"
#include "io/source.hpp"

namespace tensorkeep::store {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMarker = "tensorkeep-store";
constexpr std::string_view kVersion = "tensorkeep-store 1\n";

// Tools that copy a store may drop its empty folders.
std::vector<fs::directory_entry> entries_of(const fs::path& folder) {
  if (!fs::exists(folder)) return {};
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

}  // namespace

Folder::Folder(const fs::path& path) : path_(fs::absolute(path)) {
  if (!is_store(path_)) {
    create_folders(path_);
    write_whole_file(path_ / kMarker, kVersion);
  }
  const SourcePtr marker = open_regular_file(path_ / kMarker);
  if (marker->size() != kVersion.size() || marker->read_string(0, kVersion.size()) != kVersion) {
    throw FormatError(
        fmt::format("{} does not say {}. If a newer tensorkeep wrote the store, upgrade tensorkeep",
                    printable((path_ / kMarker).string()), in_quotes(kVersion)));
  }
}

bool Folder::is_store(const fs::path& path) {
  std::error_code absent;
  return fs::exists(path / kMarker, absent);
}

fs::path Folder::path_of(const StepFile& file) const {
  return steps_path() / fmt::format("{:010}-{}.step", file.step, file.sequence);
}

fs::path Folder::path_of(PackId pack) const {
  return packs_path() / fmt::format("{:016x}.pack", pack);
}

std::string Folder::label_of(std::int64_t step) const {
  return fmt::format("{}@{}", path_.string(), step);
}

std::vector<StepFile> Folder::all_step_files() const {
  std::vector<StepFile> files;
  for (const auto& entry : entries_of(steps_path())) {
    char* rest = nullptr;
    const std::string name = entry.path().filename();
    const std::int64_t step = std::strtoll(name.c_str(), &rest, 10);
    const StepFile file{*rest == '-' ? std::strtoull(rest + 1, nullptr, 10) : 0, step};
    if (path_of(file) == entry.path()) files.push_back(file);
  }
  std::ranges::sort(files);
  return files;
}

std::vector<StepFile> Folder::step_files() const {
  std::vector<StepFile> files = all_step_files();
  std::map<std::int64_t, std::uint64_t> newest;
  for (const StepFile& file : files) newest[file.step] = file.sequence;
  std::erase_if(files, [&](const StepFile& file) { return newest[file.step] != file.sequence; });
  return files;
}

std::optional<StepFile> Folder::find(std::int64_t step) const {
  const std::vector<StepFile> files = step_files();
  const auto found = std::ranges::find(files, step, &StepFile::step);
  return found == files.end() ? std::nullopt : std::optional(*found);
}

std::optional<std::string> Folder::read(const StepFile& file) const {
  try {
    const SourcePtr source = open_regular_file(path_of(file));
    return source->read_string(0, source->size());
  } catch (const fs::filesystem_error& error) {
    if (error.code() != std::errc::no_such_file_or_directory || fs::is_symlink(path_of(file)))
      throw;
    return std::nullopt;
  }
}

std::map<PackId, std::uint64_t> Folder::pack_sizes() const {
  std::map<PackId, std::uint64_t> sizes;
  for (const auto& entry : entries_of(packs_path())) {
    const PackId pack = std::strtoull(entry.path().filename().c_str(), nullptr, 16);
    std::error_code removed;
    const std::uint64_t size = entry.file_size(removed);
    if (!removed && path_of(pack) == entry.path()) sizes[pack] = size;
  }
  return sizes;
}

}  // namespace tensorkeep::store
