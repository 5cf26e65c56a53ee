#pragma once

#include <string_view>
#include <vector>

#include "value/paths.hpp"

// Quantization libraries save their codes and scales as ordinary tensors, which only their names
// and dtypes tell from weights. A code means nothing without its scale, and a scale must stay
// exact.
namespace tensorkeep {

/// Whether the path is that of a scale, a zero point or a table of codes, if the file is quantized.
bool names_scale(std::string_view path);

/// Whether a tensor of this dtype holds codes, if the file is quantized.
bool is_code(DType dtype);

/// Whether these places, which are places_of() a value, have both codes and scales.
bool is_quantized(const std::vector<NamedNode>& places);

/// The tensors among the places of a quantized value that are its codes or scales.
std::vector<NamedNode> codes_and_scales(const std::vector<NamedNode>& places);

}  // namespace tensorkeep
