#pragma once

#include "formats/registry.hpp"
#include "formats/zip/reader.hpp"
#include "io/cursor.hpp"
#include "value/budget.hpp"

// The readers and the writer behind read_file() and write_file().
namespace tensorkeep {

/// Where the records are, if it is what torch.save has written since torch 1.6, or TorchScript.
std::optional<std::string> find_saved_folder(const ZipReader& zip);

/// Gives `file` the value of such a zip.
void read_saved(ZipReader& zip, const ReadOptions& options, File& file);

/// The same for the files that unzipping one leaves, which have no checksums.
File read_unzipped(const Directory& folder, const ReadOptions& options);

bool is_exported(const ZipReader& zip);

/// Gives `file` the state dict of an exported program.
void read_exported(const ZipReader& zip, const ReadOptions& options, File& file);

void write_torch_zip(Node& root, const Metadata& metadata, const SinkOpener& open);

/// What torch.save wrote before that, and what pickle.dump writes.
/// Neither has checksums.
File read_pickle_stream(const SourcePtr& source, const ReadOptions& options);

/// What pickle.dump writes, with any tensors in it.
Node* read_plain_pickle(Cursor& input, Graph& graph, Budget& budget, SourcePtr file = nullptr);

void write_legacy(Node& root, const Metadata& metadata, const SinkOpener& open);

/// Whether the file starts with the magic number of a legacy file, in any protocol.
bool has_legacy_magic(std::string_view head);

/// Whether it starts as a pickle of protocol 2 or later does.
bool declares_pickle_protocol(std::string_view head);

/// Lays the modules of a TorchScript archive out as nn.Modules are, with parameters, buffers and
/// submodules apart from other attributes. The archive's code says which is which.
void arrange_script_modules(Graph& graph, const ZipReader& zip, const std::string& folder);

}  // namespace tensorkeep
