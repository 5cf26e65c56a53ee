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
    if (!holds_codes(*node)) continue;
    codes.insert(path);
    // quanto keeps them under the weight's name.
    codes.insert(std::string_view(path).substr(0, path.find("._data")));
  }
  for (const auto& [path, node] : places) {
    if (!Label(path).mentions_quantization()) continue;
    any_stem(path, [&](std::string_view stem) {
      return tensors.contains(stem) && codes.insert(stem).second;
    });
  }
  return codes;
}

/// With its dot.
std::string_view parent_of(std::string_view path) { return path.substr(0, path.rfind('.') + 1); }

/// Where the codes of a value are, which says what else must be a scale.
class Codes {
 public:
  explicit Codes(const std::vector<NamedNode>& places) : paths_(paths_of_codes(places)) {
    for (const auto& [path, node] : places) {
      if (holds_codes(*node) && node->as<Tensor>()->shape.size() > 1)
        layers_.insert(parent_of(path));
    }
  }

  bool contains(std::string_view path) const { return paths_.contains(path); }

  bool is_beside(std::string_view path) const {
    const std::string_view layer = parent_of(path);
    const std::string_view name = path.substr(layer.size());
    // Marlin's scales and MLX's zero points.
    if ((name == "s" || name == "biases") && layers_.contains(layer)) return true;
    return any_stem(path, [&](std::string_view stem) { return contains(stem); });
  }

 private:
  Paths paths_;
  Paths layers_;
};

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
  const Codes codes(places);
  bool has_float_codes = false;
  bool has_integer_codes = false;
  bool has_scale_tensor = false;
  bool has_scale_number = false;
  for (const auto& [path, node] : places) {
    const auto* tensor = node->as<Tensor>();
    if (tensor && (codes.is_beside(path) || Label(path).mentions_quantization())) return true;
    const bool is_scale = names_scale(path) && !Label(path).names_norm_gain();
    has_scale_tensor |= is_scale && tensor;
    has_scale_number |= is_scale && !tensor;
    if (!holds_codes(*node)) continue;
    // A row of bytes is more likely a random state or a mask.
    const bool is_plausible = tensor->shape.size() > 1 || tensor->dtype != DType::UInt8;
    has_float_codes |= is_small_float(tensor->dtype);
    has_integer_codes |= is_plausible && !is_small_float(tensor->dtype);
  }
  return (has_scale_tensor && (has_float_codes || has_integer_codes)) ||
         (has_scale_number && has_float_codes);
}

std::vector<NamedNode> codes_and_scales(const std::vector<NamedNode>& places) {
  const Codes codes(places);
  std::vector<NamedNode> found;
  for (const NamedNode& place : places) {
    const bool is_found =
        codes.contains(place.path) || names_scale(place.path) || codes.is_beside(place.path);
    if (is_found && place.node->is<Tensor>()) found.push_back(place);
  }
  return found;
}

}  // namespace tensorkeep
