#include <algorithm>
#include <map>
#include <set>
#include <sstream>

#include "formats/torch/files.hpp"

namespace tensorkeep {
namespace {

struct ModuleClass {
  std::set<std::string> parameters;
  std::set<std::string> buffers;
};

std::set<std::string> quoted_words(const std::string& line) {
  std::set<std::string> words;
  std::istringstream pieces(line);
  std::string word;
  while (std::getline(pieces, word, '"') && std::getline(pieces, word, '"')) words.insert(word);
  return words;
}

// code/a/b.py declares the classes of module a.b. A module class opens with these lines:
//   class Linear(Module):
//     __parameters__ = ["weight", "bias", ]
//     __buffers__ = []
std::map<std::string, ModuleClass> read_module_classes(const ZipReader& zip,
                                                       const std::string& folder) {
  constexpr std::string_view kClass = "class ";
  constexpr std::string_view kBase = "(Module):";
  const std::string prefix = folder + "code/";
  std::map<std::string, ModuleClass> classes;
  for (const auto& record : zip.records()) {
    if (!record.name.starts_with(prefix) || !record.name.ends_with(".py")) continue;
    std::string scope = record.name.substr(prefix.size(), record.name.size() - prefix.size() - 2);
    std::ranges::replace(scope, '/', '.');
    std::istringstream lines(zip.read(record));
    ModuleClass* current = nullptr;
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with(kClass) && line.ends_with(kBase)) {
        current = &classes[scope +
                           line.substr(kClass.size(), line.size() - kClass.size() - kBase.size())];
      } else if (current && line.starts_with("  __parameters__ = ")) {
        current->parameters = quoted_words(line);
      } else if (current && line.starts_with("  __buffers__ = ")) {
        current->buffers = quoted_words(line);
      }
    }
  }
  return classes;
}

}  // namespace

void arrange_script_modules(Graph& graph, const ZipReader& zip, const std::string& folder) {
  const std::map<std::string, ModuleClass> classes = read_module_classes(zip, folder);
  const auto class_of = [&](const Node& node) -> const ModuleClass* {
    const auto* object = node.as<Object>();
    if (!object || !object->callee_name()) return nullptr;
    const auto entry = classes.find(object->callee_name()->dotted());
    return entry == classes.end() ? nullptr : &entry->second;
  };

  std::set<const Dict*> arranged;
  // By index, because the loop adds nodes.
  for (std::size_t id = 0, count = graph.size(); id < count; ++id) {
    const ModuleClass* type = class_of(graph.nodes()[id]);
    Node* state = type ? graph.nodes()[id].as<Object>()->state : nullptr;
    Dict* attributes = state ? state->as<Dict>() : nullptr;
    if (!attributes || !arranged.insert(attributes).second) continue;
    Dict parameters;
    Dict buffers;
    Dict modules;
    Dict others;
    for (const auto& [key, value] : attributes->pairs) {
      const std::string name = key->is<Text>() ? key->as<Text>()->utf8 : "";
      Dict& table = type->parameters.contains(name) ? parameters
                    : type->buffers.contains(name)  ? buffers
                    : class_of(*value)              ? modules
                                                    : others;
      table.pairs.emplace_back(key, value);
    }
    others.pairs.emplace_back(graph.text("_parameters"), graph.add(std::move(parameters)));
    others.pairs.emplace_back(graph.text("_buffers"), graph.add(std::move(buffers)));
    others.pairs.emplace_back(graph.text("_modules"), graph.add(std::move(modules)));
    *attributes = std::move(others);
  }
}

}  // namespace tensorkeep
