#include "model/module_weights.hpp"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "base/depth_guard.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep {
namespace {

const Name* class_of(const Node& node) {
  const auto* object = node.as<Object>();
  return object ? object->callee_name() : nullptr;
}

// One of torch's C++ objects, as an ordinary pickle or TorchScript names it.
bool is_packed(const Node& node) {
  const Name* type = class_of(node);
  return type &&
         (type->qualname == "ScriptObject" || type->module.starts_with("__torch__.torch.classes"));
}

// torch.jit.freeze moves the weights to the constants, and takes `training` away.
bool has_weights_in_code(const Node& module, bool has_other_weights) {
  const Name* type = class_of(module);
  const Dict* attributes = module_attributes(module);
  if (!type || !type->module.starts_with("__torch__") || !attributes) return false;
  return attributes->find("CONSTANTS") && (!has_other_weights || !attributes->find("training"));
}

class ModuleLister {
 public:
  ModuleLister(const std::string& place, Budget& budget) : place_(place), budget_(budget) {}

  std::vector<NamedNode> list(const Node& module) {
    visit(module, "");
    if (has_weights_in_code(module, !weights_.empty())) {
      throw FormatError(
          "it is a frozen or traced TorchScript model, whose weights are nameless constants of its "
          "code, under 'CONSTANTS'",
          Remedy::Action::ReadTensors);
    }
    return std::move(weights_);
  }

 private:
  void visit(const Node& module, const std::string& path) {
    const DepthGuard guard(depth_);
    if (const Node* inner = compiled_module(module))
      return visit(*inner, join_path(path, "_orig_mod"));
    const Dict* attributes = module_attributes(module);
    if (!attributes) refuse(module, path, "pickles a state of its own making");
    budget_.spend(attributes->pairs.size(), "listing what it holds");
    if (std::ranges::any_of(attributes->pairs,
                            [](const auto& pair) { return is_packed(*pair.second); })) {
      refuse(module, path, "keeps its weights packed");
    }
    const std::set<std::string_view> transient = transient_buffers(module, path);
    for (const std::string_view table : {"_parameters", "_buffers", "_modules"}) {
      for (const auto& [key, value] : attributes->find(table)->as<Dict>()->pairs) {
        if (!key->is<Text>()) refuse(module, path, "has a member whose name is not text");
        const std::string& name = key->as<Text>()->utf8;
        std::string member = join_path(path, name);
        budget_.spend_on_path(member);
        if (value->is<None>() || (table == "_buffers" && transient.contains(name))) continue;
        if (table == "_modules") {
          visit(*value, member);
        } else {
          weights_.push_back({std::move(member), value});
        }
      }
    }
  }

  std::set<std::string_view> transient_buffers(const Node& module, const std::string& path) {
    std::set<std::string_view> transient;
    const Node* names = module_attributes(module)->find("_non_persistent_buffers_set");
    if (!names) return transient;
    if (!names->is<Set>())
      refuse(module, path, "lists its non-persistent buffers in an unknown form");
    for (const Node* name : names->as<Set>()->items) {
      budget_.spend_on_path({});
      if (const auto* text = name->as<Text>()) transient.insert(text->utf8);
    }
    return transient;
  }

  [[noreturn]] void refuse(const Node& module, const std::string& path,
                           std::string_view why) const {
    const Name* type = class_of(module);
    throw FormatError(
        fmt::format("the module {} ({}) {}, which only its class can turn into a state dict",
                    in_quotes(join_path(place_, path)),
                    type ? printable(type->dotted()) : "of no named class", why),
        Remedy::Action::ReadTensors);
  }

  const std::string& place_;
  Budget& budget_;
  std::vector<NamedNode> weights_;
  int depth_ = 0;
};

}  // namespace

bool is_module(const Node& node) { return module_attributes(node) || compiled_module(node); }

std::vector<NamedNode> module_weights(const Node& module, const std::string& place,
                                      Budget& budget) {
  return ModuleLister(place, budget).list(module);
}

}  // namespace tensorkeep
