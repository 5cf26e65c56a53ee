#include "tensorkeep/convert.hpp"

#include "api/files.hpp"
#include "folders/sharded.hpp"
#include "model/weights.hpp"
#include "tensorkeep/context.hpp"
#include "tensorkeep/inspect.hpp"

namespace tensorkeep {
namespace {

bool means_folder(const Address& address, const Output& output) {
  if (address.step) return false;
  if (address.name.empty() ||
      (output.max_shard_size > 0 && !std::filesystem::path(address.name).has_extension()))
    return true;
  const std::optional<Directory::Status> status = address.folder->status(address.name);
  return status && status->kind == Directory::Status::Kind::Folder;
}

/// Readers of a folder take safetensors first, so other weights in that format would hide ours.
void refuse_to_be_hidden(File& file, const DirectoryPtr& folder) {
  for (const std::string name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (!folder->status(name)) continue;
    if (diff(open(Address{folder, name}).root(), file.root()).empty()) return;
    throw PathError(
        "it holds other weights, which readers of the folder would take instead of the new ones. "
        "Remove it, or name the output file",
        folder->location(name), std::errc::file_exists);
  }
}

/// Returns the locations of the files.
std::vector<std::string> write_output(File& file, Address to, const Output& output) {
  const bool is_folder = means_folder(to, output);
  const Format format =
      output.format.value_or(is_folder ? Format::Safetensors : format_for(to.name));
  if (format == Format::Safetensors && has_arrays_for_weights(file.root())) {
    throw FormatError(
        "its weights are NumPy arrays, which no other reader of safetensors would find until they "
        "are made tensors",
        Remedy::Action::TakeWeights);
  }
  if (is_folder) {
    to = {to.as_folder(),
          format == Format::Safetensors ? "model.safetensors" : "pytorch_model.bin"};
    to.folder->make();
    if (format != Format::Safetensors) refuse_to_be_hidden(file, to.folder);
  }
  require_file_address(to);
  if (output.max_shard_size == 0 && is_folder) {
    write_unsharded(file.root(), *to.folder, to.name, format, file.metadata);
    return {to.label()};
  }
  if (output.max_shard_size == 0) {
    write_file(
        file.root(), format,
        [&] { return to.folder->create(to.name, Directory::Creation::Replace); }, file.metadata);
    return {to.label()};
  }
  std::vector<std::string> files =
      write_sharded(file.graph, *to.folder, to.name, format, output.max_shard_size, file.metadata);
  for (std::string& name : files) name = to.folder->location(name);
  return files;
}

}  // namespace

ConversionReport convert(const Address& from, const Address& to, const Conversion& conversion,
                         const Output& output) {
  File file = open(from);
  return in_file(from.label(), [&] {
    if (file.format == Format::TorchScript && !conversion.weights) {
      throw FormatError("it is a TorchScript archive, whose code cannot be converted",
                        Remedy::Action::TakeWeights);
    }
    if (file.format == Format::Exported && to.name.ends_with(".pt2")) {
      throw FormatError("it is an exported program, of which only the weights can be converted",
                        "Give the result another suffix than .pt2");
    }
    ConversionReport report = convert(file.graph, conversion);
    report.files = write_output(file, to, output);
    return report;
  });
}

}  // namespace tensorkeep
