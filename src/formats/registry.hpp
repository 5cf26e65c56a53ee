#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "tensorkeep/file.hpp"

// The formats of single files. To add one, give it a folder here and a row in registry.cpp.
namespace tensorkeep {

/// Called once the value is known to be savable.
using SinkOpener = std::function<std::unique_ptr<Sink>()>;

/// The first bytes of a file, by which its format is known.
std::string head_of(const Source& source);

/// Parses any supported file, going by its content, or the first of several saves in it. No tensor
/// data is read. What is parsed is verified now, and the storages verify what they read. To
/// salvage, it gives storages even for data that is missing, and reading that throws CorruptError.
File read_file(const SourcePtr& source, const ReadOptions& options = {});

/// read_file() for a source that should be one save. It refuses any other.
File read_whole_file(const SourcePtr& source, const ReadOptions& options);

/// Whether a file with this head has the signature of any format.
bool starts_as_save(std::string_view head);

/// The same, but no zip or pickle counts that may be something other than a checkpoint.
bool starts_as_checkpoint(std::string_view head);

/// Writes `root` and commits it. The tensors under `root` are compacted in place. Throws
/// std::invalid_argument for a format that is only read.
void write_file(Node& root, Format format, const SinkOpener& open, const Metadata& metadata = {});

/// A tensor of Layout::Unknown. `bytes` may be null.
Tensor tensor_of_unknown_dtype(Graph& graph, std::string_view dtype, Shape shape, StoragePtr bytes);

/// For File::unused: bytes that belong to nothing, which a load ignores and a verification reports.
NamedStorage stray_bytes(std::uint64_t count, std::string_view where);

}  // namespace tensorkeep
