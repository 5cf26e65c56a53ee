#pragma once

#include "formats/registry.hpp"

// What the functions that take an Address have in common.
namespace tensorkeep {

/// The file at the address, or null if that is a folder or a step.
SourcePtr open_if_file(const Address& address);

/// An object store cannot tell the two apart.
[[noreturn]] void throw_missing_or_empty(const Address& folder);

/// Throws unless a file may be written there.
void require_file_address(const Address& address);

/// save(), for a caller that lets the tensors under `root` be compacted in place.
void save_in_place(Node& root, const Address& address, const Metadata& metadata,
                   std::optional<Format> format);

}  // namespace tensorkeep
