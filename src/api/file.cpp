#include "api/files.hpp"
#include "folders/folder.hpp"
#include "tensorkeep/context.hpp"
#include "tensorkeep/store.hpp"
#include "value/walk.hpp"

namespace tensorkeep {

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

void throw_missing_or_empty(const Address& folder) {
  throw PathError("there is no such folder, or it is empty", folder.label(),
                  std::errc::no_such_file_or_directory);
}

File open(const Address& address, bool verify) {
  return in_file(address.label(), [&] {
    if (const SourcePtr source = open_if_file(address))
      return read_file_in(*address.folder, source, verify);
    const DirectoryPtr folder = address.as_folder();
    if (address.step || Store::exists(*folder)) return Store(folder).load(address.step);
    const std::vector<std::string> names = folder->list();
    if (names.empty() && address.name.empty()) throw_missing_or_empty(address);
    return read_folder(*folder, names, verify);
  });
}

File open(const std::filesystem::path& path, bool verify) { return open(resolve(path), verify); }

File open(const SourcePtr& source, bool verify) { return read_file(source, verify); }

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
