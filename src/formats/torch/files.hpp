#pragma once

#include "formats/registry.hpp"
#include "formats/zip/reader.hpp"

// The readers and the writer behind read_file() and write_file().
namespace tensorkeep {

/// Whether the file starts as any zip does, or as one that torch wrote.
bool starts_as_zip(std::string_view head);
bool starts_as_torch_zip(std::string_view head);

/// What torch.save has written since torch 1.6, and TorchScript archives.
File read_saved_zip(const SourcePtr& source, bool verify);

/// The same, or what torch.export.save writes.
File read_torch_zip(const SourcePtr& source, bool verify);

bool is_big_endian(const ZipReader& zip, const std::string& folder);

bool is_exported(const ZipReader& zip);

/// Adds the state dict of an exported program to `file`, and returns it.
Node* read_exported(const ZipReader& zip, bool verify, File& file);

void write_torch_zip(Node& root, const Metadata& metadata, const SinkOpener& open);

/// What torch.save wrote before that, and what pickle.dump writes.
/// Neither has checksums.
File read_pickle_stream(const SourcePtr& source, bool verify);

/// Whether the file starts with the magic number of a legacy file, in any protocol.
bool has_legacy_magic(std::string_view head);

/// Whether it starts as a pickle of protocol 2 or later does.
bool declares_pickle_protocol(std::string_view head);

/// Lays the modules of a TorchScript archive out as nn.Modules are, with parameters, buffers and
/// submodules apart from other attributes. The archive's code says which is which.
void arrange_script_modules(Graph& graph, const ZipReader& zip, const std::string& folder);

}  // namespace tensorkeep
