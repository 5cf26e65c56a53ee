#pragma once

#include "formats/registry.hpp"
#include "formats/zip/reader.hpp"

// The readers and the writer behind read_file() and write_file().
namespace tensorkeep {

/// What torch.save has written since torch 1.6, and TorchScript archives.
File read_torch_zip(const SourcePtr& source, bool verify);

void write_torch_zip(Node& root, const Metadata& metadata, const SinkOpener& open);

/// What torch.save wrote before that, and what pickle.dump writes.
File read_pickle_stream(const SourcePtr& source);

/// Whether the source starts with the magic number of a legacy file, in any protocol.
bool has_legacy_magic(const Source& source);

/// Lays the modules of a TorchScript archive out as nn.Modules are, with parameters, buffers and
/// submodules apart from other attributes. The archive's code says which is which.
void arrange_script_modules(Graph& graph, const ZipReader& zip, const std::string& folder);

}  // namespace tensorkeep
