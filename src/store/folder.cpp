#include "store/folder.hpp"

#include <algorithm>
#include <cstdlib>

#include <fmt/format.h>

#include "io/source.hpp"
#include "tensorkeep/io.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep::store {
namespace {

constexpr const char* kMarker = "tensorkeep-store";
constexpr const char* kSteps = "steps";
constexpr const char* kPacks = "packs";
constexpr std::string_view kVersion = "tensorkeep-store 1\n";

}  // namespace

Folder::Folder(DirectoryPtr root)
    : root_(std::move(root)), steps_(root_->subfolder(kSteps)), packs_(root_->subfolder(kPacks)) {
  if (!is_store(*root_)) {
    root_->make();
    write_whole(*root_->create(kMarker, Directory::Creation::Replace), kVersion);
  }
  const SourcePtr marker = root_->open(kMarker);
  if (marker->size() != kVersion.size() || marker->read_string(0, kVersion.size()) != kVersion) {
    throw FormatError(
        fmt::format("{} does not say {}", printable(root_->location(kMarker)), in_quotes(kVersion)),
        "If a newer tensorkeep wrote the store, upgrade tensorkeep");
  }
}

bool Folder::is_store(const Directory& folder) { return folder.status(kMarker).has_value(); }

bool Folder::is_own_subfolder(std::string_view name) { return name == kSteps || name == kPacks; }

bool Folder::holds_steps(const Directory& folder, const std::string& name) {
  return name == kSteps && folder.status(kPacks) &&
         std::ranges::any_of(folder.subfolder(name)->list(),
                             [](const std::string& file) { return file.ends_with(".step"); });
}

std::string Folder::name_of(const StepFile& file) {
  return fmt::format("{:010}-{}.step", file.step, file.sequence);
}

std::string Folder::name_of(PackId pack) { return fmt::format("{:016x}.pack", pack); }

std::string Folder::label_of(std::optional<std::int64_t> step) const {
  return Address{root_, "", step}.label();
}

void Folder::write(const StepFile& file, std::string_view bytes) const {
  // Tools that copy a store may drop its empty folders.
  steps_->make();
  write_whole(*steps_->create(name_of(file), Directory::Creation::Replace), bytes);
}

std::vector<StepFile> Folder::all_step_files() const {
  std::vector<StepFile> files;
  for (const std::string& name : steps_->list()) {
    char* rest = nullptr;
    const std::int64_t step = std::strtoll(name.c_str(), &rest, 10);
    const StepFile file{*rest == '-' ? std::strtoull(rest + 1, nullptr, 10) : 0, step};
    if (name_of(file) == name) files.push_back(file);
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
    const SourcePtr source = steps_->open(name_of(file));
    return source->read_string(0, source->size());
  } catch (const std::filesystem::filesystem_error& error) {
    // One that is still listed is a link to nothing, and has not been removed.
    if (!is_missing(error) || std::ranges::count(steps_->list(), name_of(file)) > 0) throw;
    return std::nullopt;
  }
}

std::map<PackId, std::uint64_t> Folder::pack_sizes() const {
  std::map<PackId, std::uint64_t> sizes;
  for (const std::string& name : packs_->list()) {
    const PackId pack = std::strtoull(name.c_str(), nullptr, 16);
    const auto status = name_of(pack) == name ? packs_->status(name) : std::nullopt;
    if (status) sizes[pack] = status->size;
  }
  return sizes;
}

}  // namespace tensorkeep::store
