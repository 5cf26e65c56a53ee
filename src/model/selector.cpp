#include "model/selector.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <ranges>

#include "base/depth_guard.hpp"
#include "tensorkeep/checkpoint.hpp"
#include "tensorkeep/convert.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/text.hpp"
#include "value/budget.hpp"
#include "value/paths.hpp"

namespace tensorkeep {
namespace {

bool is_match(const std::string& pattern, const std::string& name) {
  const auto fits = [&](const std::string& text) {
    return text == pattern || fnmatch(pattern.c_str(), text.c_str(), FNM_NOESCAPE) == 0 ||
           fnmatch((pattern + ".*").c_str(), text.c_str(), FNM_NOESCAPE) == 0;
  };
  const std::size_t wrappers = length_of_wrappers(name);
  return fits(name) || (wrappers > 0 && fits(name.substr(wrappers)));
}

std::string label_of(const Node& key) {
  if (const auto* number = key.as<std::int64_t>()) return std::to_string(*number);
  return key.is<Text>() ? key.as<Text>()->utf8 : "?";
}

class DictFilter {
 public:
  DictFilter(Graph& graph, Selector& selector)
      : graph_(graph),
        selector_(selector),
        selection_(selector.selection()),
        budget_({graph.root()}) {}

  std::vector<std::string> run() {
    if (!graph_.root()->is<Dict>())
      throw FormatError("it has no keys to select or rename", Remedy::Action::TakeWeights);
    Dict result = filter(*graph_.root()->as<Dict>(), "", "");
    if (result.attributes && !selection_.rename.empty()) rename_versions(result);
    graph_.set_root(graph_.add(std::move(result)));
    return std::move(skipped_);
  }

 private:
  /// The two paths are the dict's, before and after the renaming.
  Dict filter(const Dict& dict, const std::string& old_path, const std::string& new_path) {
    const DepthGuard guard(depth_);
    Dict result{.ordered = dict.ordered, .attributes = dict.attributes};
    std::set<std::string> taken;
    for (auto [key, value] : dict.pairs) {
      const std::string label = label_of(*key);
      const std::string new_label =
          depth_ == 1 && key->is<Text>() ? selector_.renamed(label) : label;
      const std::string before = join_path(old_path, label);
      budget_.spend_on_path(before);
      if (key->is<Text>() && !taken.insert(new_label).second)
        throw FormatError("after the renaming, two of its keys would be " + in_quotes(new_label));
      value = filter_value(*value, before, join_path(new_path, new_label));
      if (value)
        result.pairs.emplace_back(new_label == label ? key : graph_.text(new_label), value);
    }
    return result;
  }

  /// Null if nothing of it is taken.
  Node* filter_value(Node& value, const std::string& before, const std::string& after) {
    const auto* inner = value.as<Dict>();
    const bool has_patterns = !selection_.include.empty() || !selection_.exclude.empty();
    const bool is_opaque = before == kCheckpointKey || before.ends_with("_extra_state");
    if (inner && !inner->pairs.empty() && has_patterns && !is_opaque &&
        !selector_.excludes({before, after})) {
      Dict kept = filter(*inner, before, after);
      return kept.pairs.empty() ? nullptr : graph_.add(std::move(kept));
    }
    if (selector_.takes({before, after})) return &value;
    skipped_.push_back(before);
    return nullptr;
  }

  // The versions of the submodules are by their paths, which have no dot at the end.
  void rename_versions(Dict& dict) {
    const Node* versions = dict.attributes->as<Dict>()->find("_metadata");
    if (!versions || !versions->is<Dict>()) return;
    Dict renamed = *versions->as<Dict>();
    Pairs moved;
    std::erase_if(renamed.pairs, [&](const auto& pair) {
      const std::string path = label_of(*pair.first) + ".";
      std::string now = selector_.renamed(path);
      if (now == path) return false;
      if (now.ends_with('.')) now.pop_back();
      moved.emplace_back(graph_.text(now), pair.second);
      return true;
    });
    // Last, so that they win over the entries that had those paths.
    renamed.pairs.insert(renamed.pairs.end(), moved.begin(), moved.end());
    Dict attributes = *dict.attributes->as<Dict>();
    for (auto& [key, value] : attributes.pairs) {
      if (value == versions) value = graph_.add(renamed);
    }
    dict.attributes = graph_.add(std::move(attributes));
  }

  Graph& graph_;
  Selector& selector_;
  const Selection& selection_;
  Budget budget_;
  std::vector<std::string> skipped_;
  int depth_ = 0;
};

}  // namespace

std::size_t length_of_wrappers(std::string_view name) {
  std::string_view rest = name;
  while (rest.starts_with("module.") || rest.starts_with("_orig_mod."))
    rest.remove_prefix(rest.find('.') + 1);
  return name.size() - rest.size();
}

std::string Selector::renamed(const std::string& name) {
  // In the map's order, a longer start of one name comes after a shorter.
  for (const auto& [start, replacement] : std::views::reverse(selection_.rename)) {
    if (!name.starts_with(start)) continue;
    has_renamed_ = true;
    return replacement + name.substr(start.size());
  }
  return name;
}

bool Selector::matches(const std::vector<std::string>& patterns,
                       std::initializer_list<std::string> names) {
  bool is_found = false;
  for (const std::string& pattern : patterns) {
    if (std::ranges::none_of(names, [&](const auto& name) { return is_match(pattern, name); }))
      continue;
    used_patterns_.insert(&pattern);
    is_found = true;
  }
  return is_found;
}

bool Selector::excludes(std::initializer_list<std::string> names) {
  return matches(selection_.exclude, names);
}

bool Selector::takes(std::initializer_list<std::string> names) {
  const bool is_included = selection_.include.empty() || matches(selection_.include, names);
  return !excludes(names) && is_included;
}

void Selector::require_all_used(std::string_view where) const {
  if (!selection_.rename.empty() && !has_renamed_) {
    throw FormatError(
        fmt::format("no top-level key in {} starts with ", where) +
        in_quotes(selection_.rename.begin()->first) +
        (selection_.rename.size() > 1 ? ", or with any other that is to be renamed" : ""));
  }
  for (const auto* patterns : {&selection_.include, &selection_.exclude}) {
    for (const std::string& pattern : *patterns) {
      if (!used_patterns_.contains(&pattern))
        throw FormatError(
            fmt::format("nothing in {} matches the pattern {}", where, in_quotes(pattern)));
    }
  }
}

std::vector<std::string> select(Graph& graph, const Selection& selection, UnusedRules unused) {
  if (selection.is_empty()) return {};
  Selector selector(selection);
  std::vector<std::string> skipped = DictFilter(graph, selector).run();
  if (unused == UnusedRules::Refuse) selector.require_all_used();
  return skipped;
}

void select_in_both(Graph& first, Graph& second, const Selection& selection) {
  if (selection.is_empty()) return;
  Selector selector(selection);
  for (Graph* graph : {&first, &second}) DictFilter(*graph, selector).run();
  selector.require_all_used("either side");
}

}  // namespace tensorkeep
