#pragma once

#include <memory>

#include "gil.hpp"
#include "tensorkeep/io.hpp"

// Python's files as the core's sources, sinks and directories. These functions need the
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

}  // namespace tensorkeep::python
