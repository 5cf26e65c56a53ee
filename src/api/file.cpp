#include <algorithm>

#include "api/files.hpp"
#include "folders/archive.hpp"
#include "folders/dcp.hpp"
#include "folders/folder.hpp"
#include "folders/sharded.hpp"
#include "formats/torch/files.hpp"
#include "io/fetch_once.hpp"
#include "tensorkeep/context.hpp"
#include "tensorkeep/inspect.hpp"
#include "tensorkeep/store.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

/// Such a folder means the model, as it does to other libraries.
bool holds_model_beside_store(const Directory& folder, const std::vector<std::string>& names) {
  const auto marks_model = [](const std::string& name) {
    return name == dcp::kCatalogName || name == "MLmodel" || name == "state_dict.pth";
  };
  if (find_named_model_file(names) || std::ranges::any_of(names, marks_model)) return true;
  const auto loose = std::ranges::find_if(names, [](const std::string& name) {
    return name.ends_with(".safetensors") || name.ends_with(kIndexSuffix);
  });
  if (loose == names.end()) return false;
  throw FormatError("it holds both a store and " + in_quotes(*loose),
                    "Name that file, or " + printable(folder.location("@latest")));
}

File read_as_folder(const Address& address, const ReadOptions& options) {
  const DirectoryPtr folder = address.as_folder();
  if (address.step) return Store(folder).load(address.step);
  const std::vector<std::string> names = folder->list();
  if (Store::exists(*folder) && !holds_model_beside_store(*folder, names))
    return Store(folder).load();
  if (names.empty() && address.name.empty()) throw_missing_or_empty(address);
  if (std::optional<File> file = read_folder(*folder, names, options)) return std::move(*file);
  // Unzipping a torch file into a new folder leaves one more inside that.
  const auto only = names.size() == 1 ? folder->status(names.front()) : std::nullopt;
  if (only && only->kind == Directory::Status::Kind::Folder) {
    const DirectoryPtr inner = folder->subfolder(names.front());
    if (is_unzipped(inner->list())) return read_unzipped(*inner, options);
  }
  throw PathError("it is a folder, with no model, index of shards or store", folder->location(""),
                  std::errc::is_a_directory);
}

File read_any(Address address, const ReadOptions& options) {
  if (options.is_read_twice) address.folder = fetching_once(address.folder);
  const SourcePtr source = open_file_or_its_index(address);
  return source ? read_file_in(*address.folder, source, options) : read_as_folder(address, options);
}

template <class Read>
File with_salvage(ReadOptions options, const Read& read) {
  options.verify |= options.salvage;
  File file = read(options);
  if (options.salvage) drop_damaged_tensors(file);
  return file;
}

}  // namespace

// Trying costs no more than asking, which for a URL would be one more request.
SourcePtr open_if_file(const Address& address) {
  if (address.name.empty()) return nullptr;
  try {
    return address.folder->open_any(address.name);
  } catch (const std::filesystem::filesystem_error& error) {
    if (error.code() != std::errc::is_a_directory) throw;
    return nullptr;
  }
}

SourcePtr open_file_or_its_index(const Address& address) {
  try {
    return open_if_file(address);
  } catch (const std::filesystem::filesystem_error& error) {
    const std::string index = address.name + std::string(kIndexSuffix);
    const bool may_be_sharded = names_checkpoint(address.name) || address.name.ends_with(".bin");
    if (!is_missing(error) || !may_be_sharded || !address.folder->status(index)) throw;
    return address.folder->open(index);
  }
}

void throw_missing_or_empty(const Address& folder) {
  throw PathError("there is no such folder, or it is empty", folder.label(),
                  std::errc::no_such_file_or_directory);
}

File open(const Address& address, const ReadOptions& options) {
  return in_file(address.label(), [&] {
    return with_salvage(options, [&](const ReadOptions& used) { return read_any(address, used); });
  });
}

File open(const Address& address, bool verify) {
  return open(address, ReadOptions{.verify = verify});
}

File open(const std::filesystem::path& path, bool verify) { return open(resolve(path), verify); }

File open(const SourcePtr& source, const ReadOptions& options) {
  return with_salvage(options, [&](const ReadOptions& used) {
    std::optional<File> archive = read_archive(source, used);
    return archive ? std::move(*archive) : read_file(source, used);
  });
}

File open(const SourcePtr& source, bool verify) {
  return open(source, ReadOptions{.verify = verify});
}

void require_file_address(const Address& address) {
  if (address.step) {
    throw PathError("it is a step of a store, which only the store can save", address.label(),
                    std::errc::invalid_argument);
  }
  if (address.name.empty())
    throw PathError("it is a folder", address.label(), std::errc::is_a_directory);
}

void save_in_place(Node& root, const Address& address, const Metadata& metadata,
                   std::optional<Format> format) {
  require_file_address(address);
  const auto create = [&] {
    return address.folder->create(address.name, Directory::Creation::Replace);
  };
  in_file(address.label(),
          [&] { write_file(root, format.value_or(format_for(address.name)), create, metadata); });
}

// Writing compacts the tensors, which the caller's must not notice. So these save a copy.
void save(const Graph& graph, const Address& address, const Metadata& metadata,
          std::optional<Format> format) {
  Graph copy;
  save_in_place(checked_copy(graph, copy), address, metadata, format);
}

void save(const Graph& graph, std::unique_ptr<Sink> sink, Format format, const Metadata& metadata) {
  Graph copy;
  write_file(checked_copy(graph, copy), format, [&] { return std::move(sink); }, metadata);
}

void save(const Graph& graph, const std::filesystem::path& path, const Metadata& metadata) {
  save(graph, resolve(path), metadata);
}

}  // namespace tensorkeep
