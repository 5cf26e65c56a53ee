#pragma once

#include "formats/registry.hpp"

// The reader and writer behind read_file() and write_file().
namespace tensorkeep {

/// A file of ours gives the value that was saved. Any other gives a dict of its tensors.
File read_safetensors(const SourcePtr& source, const ReadOptions& options);

void write_safetensors(Node& root, const Metadata& metadata, const SinkOpener& open);

}  // namespace tensorkeep
