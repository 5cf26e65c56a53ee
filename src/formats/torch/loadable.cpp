#include "formats/torch/loadable.hpp"

#include <fmt/format.h>

#include "base/limits.hpp"
#include "formats/pickle/python_types.hpp"
#include "formats/torch/types.hpp"
#include "tensorkeep/text.hpp"
#include "value/build_cost.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

// A reader turns some calls into tensors, sets or bytes at once, and then has no object to fill.
void check_object(const Object& object) {
  const Name* callee = object.callee_name();
  if (!callee && !object.callee->is<Object>()) {
    throw FormatError("an object is made by something that is not a class or function");
  }
  const bool is_filled = object.state || !object.items.empty() || !object.pairs.empty();
  if (!callee || !is_filled || object.construction != Construction::Call) return;

  Graph scratch;
  Node& made = *scratch.add(Object{object.construction, object.callee, object.args});
  simplify_python_type(made, scratch);
  if (made.is<Object>()) simplify_tensor(made, scratch);
  const bool is_ordered_dict =
      made.is<Dict>() && object.items.empty() && (!object.state || object.state->is<Dict>());
  if (made.is<Object>() || is_ordered_dict) return;
  throw FormatError(fmt::format("an object's __reduce__ gives state or items to the result of {}",
                                in_quotes(callee->dotted())));
}

}  // namespace

void check_loadable(Node& root) {
  const Items reached = reachable_but_scalars({&root});
  for (const Node* node : reached) {
    if (const auto* object = node->as<Object>()) check_object(*object);
    const auto* tensor = node->as<Tensor>();
    if (tensor && tensor->device.size() > limits::kDeviceBytes) {
      throw FormatError("the name of a tensor's device is past the limit");
    }
  }
  check_build_cost({&root}, reached);
}

}  // namespace tensorkeep
