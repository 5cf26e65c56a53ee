#include <algorithm>
#include <cctype>

#include "api/files.hpp"
#include "api/model_folder.hpp"
#include "folders/folder.hpp"
#include "folders/sharded.hpp"
#include "tensorkeep/inspect.hpp"
#include "tensorkeep/store.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep {
namespace {

/// Readers of a folder take safetensors first, so other weights in that format would hide ours.
void refuse_to_be_hidden(Node& root, const DirectoryPtr& folder, const std::string& rival) {
  for (const std::string& name : {rival, rival + std::string(kIndexSuffix)}) {
    if (!folder->status(name)) continue;
    if (diff(open(Address{folder, name}).root(), root).empty()) return;
    throw PathError(
        "it holds other weights, which readers of the folder would take instead of the new ones. "
        "Remove it, or name the output file",
        folder->location(name), std::errc::file_exists);
  }
}

/// Whoever reads such a folder would go on taking what it has now.
void refuse_to_mix(const Directory& folder, const std::string& stem, const Output& output) {
  const auto refuse = [&](const std::string& cause) {
    throw PathError(cause, folder.location(""), std::errc::invalid_argument);
  };
  if (Store::exists(folder)) refuse("it is a store, which only the store can save to");
  if (stem == "adapter_model" && output.max_shard_size > 0)
    refuse("PEFT cannot load an adapter in shards");
  for (const std::string& name : folder.list()) {
    const std::string own = stem_of_weights(name);
    if (!own.empty() && own != stem)
      refuse("its readers take " + printable(name) + ". To replace that, give its path");
  }
}

}  // namespace

bool has_suffix(const std::string& name) {
  const std::string ending = std::filesystem::path(name).extension().string();
  const auto is_letter = [](unsigned char letter) { return std::isalpha(letter) != 0; };
  return names_checkpoint(name) ||
         (ending.size() > 1 && std::all_of(ending.begin() + 1, ending.end(), is_letter));
}

bool means_folder(const Address& address, const Output& output) {
  if (address.step) return false;
  if (address.name.empty() || (output.max_shard_size > 0 && !has_suffix(address.name))) return true;
  const std::optional<Directory::Status> status = address.folder->status(address.name);
  return status && status->kind == Directory::Status::Kind::Folder;
}

std::vector<std::string> write_output(Graph& graph, const Metadata& metadata, Address to,
                                      const Output& output, const std::string& stem) {
  Node& root = *graph.root();
  const bool is_folder = means_folder(to, output);
  const Format format =
      output.format.value_or(is_folder ? Format::Safetensors : format_for(to.name));
  if (is_folder) {
    const std::string safetensors = (stem.empty() ? "model" : stem) + ".safetensors";
    const std::string torch = (stem.empty() ? "pytorch_model" : stem) + ".bin";
    to = {to.as_folder(), format == Format::Safetensors ? safetensors : torch};
    to.folder->make();
    refuse_to_mix(*to.folder, stem, output);
    if (format != Format::Safetensors) refuse_to_be_hidden(root, to.folder, safetensors);
  }
  require_file_address(to);
  if (output.max_shard_size == 0 && is_folder) {
    write_unsharded(root, *to.folder, to.name, format, metadata);
    return {to.label()};
  }
  if (output.max_shard_size == 0) {
    const auto create = [&] { return to.folder->create(to.name, Directory::Creation::Replace); };
    write_file(root, format, create, metadata);
    return {to.label()};
  }
  std::vector<std::string> files =
      write_sharded(graph, *to.folder, to.name, format, output.max_shard_size, metadata);
  for (std::string& name : files) name = to.folder->location(name);
  return files;
}

}  // namespace tensorkeep
