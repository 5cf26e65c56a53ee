#pragma once

#include <memory>

#include "formats/registry.hpp"
#include "gil.hpp"
#include "io/mover.hpp"
#include "io/sink.hpp"
#include "io/source.hpp"

// Python's files and callbacks as the core's sources, sinks and storages. These functions need the
// GIL. What they return does not: it takes the GIL for each call into Python.
namespace tensorkeep::python {

std::filesystem::path to_path(nb::handle bytes);

/// `folder` is a path as bytes, or a tensorkeep._urls.Folder.
DirectoryPtr make_directory(nb::handle folder);

/// `target` is a path as bytes, a tensorkeep._streams.Reader, or a Folder paired with a reader of
/// one of its files or with None.
File read_target(nb::handle target, bool verify);

/// `target` is a path as bytes, or a tensorkeep._streams.Writer. Nothing is opened until the result
/// is called.
SinkOpener make_sink_opener(nb::handle target);

/// Memory that is not addressable, such as a GPU's, behind `read(offset, memoryview)`.
StoragePtr callback_storage(nb::handle read, std::uint64_t size);

/// `destination` is an address, `write(offset, memoryview)`, or None to verify alone.
Transfer make_transfer(StoragePtr from, nb::handle destination);

}  // namespace tensorkeep::python
