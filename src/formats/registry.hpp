#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "io/posix/local_directory.hpp"
#include "io/sink.hpp"
#include "io/source.hpp"
#include "tensorkeep/file.hpp"

namespace tensorkeep {

/// Safetensors for that suffix, and else the torch format.
Format format_for(const std::filesystem::path& path);

/// Parses any supported file, going by its content. No tensor data is read. With `verify`, what is
/// parsed is verified now, and the storages can verify what they read.
File read_file(const SourcePtr& source, bool verify = true);

/// read_file() takes the first of several saves, as a stream's reader must. This is for a source
/// that should be one save, and refuses any other.
File read_whole_file(const SourcePtr& source, bool verify);

/// Whether the source starts as a torch file, safetensors or a pickle of protocol 2 or later does.
bool starts_as_save(const Source& source);

/// The same, but no other zip or pickle counts.
bool is_torch_file_or_safetensors(const Source& source);

/// Whether the source starts as an index of shards does.
bool is_index(const Source& source);

/// For File::unused: bytes that belong to nothing, which a load ignores and a verification reports.
NamedStorage stray_bytes(std::uint64_t count, std::string_view where);

/// read_whole_file() for a file that may also be an index of the shards in `folder`.
File read_file_in(const Directory& folder, const SourcePtr& source, bool verify);

/// A model's folder, or a distributed checkpoint.
File read_folder(const Directory& folder, bool verify);

/// Any of those by path.
File read_path(const std::filesystem::path& path, bool verify = true);

using SinkOpener = std::function<std::unique_ptr<Sink>()>;

/// Writes `root` as TorchZip or Safetensors and commits it. `open` is called once the value is
/// known to be savable. The tensors under `root` are compacted in place.
void write_file(Node& root, Format format, const SinkOpener& open, const Metadata& metadata = {});

}  // namespace tensorkeep
