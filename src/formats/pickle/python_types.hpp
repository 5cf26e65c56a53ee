#pragma once

#include <string_view>

#include "tensorkeep/value.hpp"

// What pickle's protocols and Python's versions spell differently, brought to one form.
namespace tensorkeep {

/// Throws FormatError if a class or function of this name is past the limit.
void check_name_length(std::string_view module, std::string_view qualname);

/// A name from a pickle, with Python 2's spellings replaced by today's.
Name python3_name(std::string_view module, std::string_view qualname);

/// If the Object in `node` is a roundabout spelling of bytes, a set, an OrderedDict, a nested name
/// or a bare instance, replaces it by that. Returns what the copy costs, for a Budget.
std::size_t simplify_python_type(Node& node, Graph& graph);

}  // namespace tensorkeep
