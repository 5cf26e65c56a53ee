#pragma once

#include <memory>

#include "gil.hpp"
#include "io/mover.hpp"
#include "tensorkeep/io.hpp"

// Python's files and callbacks as the core's sources, sinks and storages. These functions need the
// GIL. What they return does not: it takes the GIL for each call into Python.
namespace tensorkeep::python {

/// A caller gets back just what its own file object raised. A driver's errors become the core's.
enum class Owner : std::uint8_t { Caller, Driver };

/// `reader` is a tensorkeep._io._streams.Reader.
SourcePtr make_source(nb::handle reader, Owner owner);

/// `writer` is a tensorkeep._io._streams.Writer.
std::unique_ptr<Sink> make_sink(nb::handle writer, Owner owner);

/// `driver` is a tensorkeep._io._directory.Directory.
DirectoryPtr make_directory(nb::handle driver);

/// Memory that is not addressable, such as a GPU's, behind `read(offset, memoryview)`.
StoragePtr callback_storage(nb::handle read, std::uint64_t size);

/// `destination` is an address, `write(offset, memoryview)`, or None to verify alone.
Transfer make_transfer(StoragePtr from, nb::handle destination);

}  // namespace tensorkeep::python
