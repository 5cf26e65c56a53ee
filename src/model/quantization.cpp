#include "model/quantization.hpp"

#include <algorithm>
#include <set>

#include "model/labels.hpp"

namespace tensorkeep {
namespace {

using Paths = std::set<std::string_view>;

/// Calls `visit` with each start of the path that ends before a dot or an underscore, until it is
/// true.
template <class Visit>
bool any_stem(std::string_view path, const Visit& visit) {
  for (std::size_t end = path.find_first_of("._"); end != std::string_view::npos;
       end = path.find_first_of("._", end + 1)) {
    if (visit(path.substr(0, end))) return true;
  }
  return false;
}

bool is_small_float(DType dtype) {
  return info(dtype).category == Category::Float && info(dtype).size == 1;
}

bool holds_codes(const Node& node) {
  return node.is<Tensor>() && is_code(node.as<Tensor>()->dtype);
}

/// The paths of codes, beside which "fc.weight_s" or "fc.weight.code" is a scale by its place
/// alone. They include codes packed into floats, which the name of their scale gives away.
Paths paths_of_codes(const std::vector<NamedNode>& places) {
  Paths tensors;
  Paths codes;
  for (const auto& [path, node] : places) {
    if (node->is<Tensor>()) tensors.insert(path);
    if (holds_codes(*node)) codes.insert(path);
  }
  for (const auto& [path, node] : places) {
    if (!Label(path).mentions_quantization()) continue;
    any_stem(path, [&](std::string_view stem) {
      return tensors.contains(stem) && codes.insert(stem).second;
    });
  }
  return codes;
}

bool is_beside(std::string_view path, const Paths& codes) {
  return any_stem(path, [&](std::string_view stem) { return codes.contains(stem); });
}

}  // namespace

bool names_scale(std::string_view path) {
  const std::string_view last = path.substr(path.rfind('.') + 1);
  return Label(last).mentions_scale() || Label(path).mentions_quantization() ||
         Label(path.substr(0, path.find('.'))).names_scales();
}

bool is_code(DType dtype) {
  return is_small_float(dtype) || info(dtype).category == Category::Quantized ||
         info(dtype).category == Category::Bits || dtype == DType::Int8 || dtype == DType::UInt8 ||
         dtype == DType::Int16 || dtype == DType::Int32 || dtype == DType::UInt32;
}

bool is_quantized(const std::vector<NamedNode>& places) {
  const Paths codes = paths_of_codes(places);
  bool has_float_codes = false;
  bool has_integer_codes = false;
  bool has_scale_tensor = false;
  bool has_scale_number = false;
  for (const auto& [path, node] : places) {
    const auto* tensor = node->as<Tensor>();
    if (tensor && (is_beside(path, codes) || Label(path).mentions_quantization())) return true;
    if (names_scale(path)) (tensor ? has_scale_tensor : has_scale_number) = true;
    if (!holds_codes(*node)) continue;
    // A row of bytes is more likely a random state or a mask.
    const bool is_plausible = tensor->shape.size() > 1 || tensor->dtype != DType::UInt8;
    (is_small_float(tensor->dtype) ? has_float_codes : has_integer_codes) |= is_plausible;
  }
  return (has_scale_tensor && (has_float_codes || has_integer_codes)) ||
         (has_scale_number && has_float_codes);
}

std::vector<NamedNode> codes_and_scales(const std::vector<NamedNode>& places) {
  const Paths codes = paths_of_codes(places);
  std::vector<NamedNode> found;
  for (const NamedNode& place : places) {
    const bool is_found =
        codes.contains(place.path) || names_scale(place.path) || is_beside(place.path, codes);
    if (is_found && place.node->is<Tensor>()) found.push_back(place);
  }
  return found;
}

}  // namespace tensorkeep
