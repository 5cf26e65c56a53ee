#include "tensorkeep/match.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <unordered_map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "model/selector.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep {
namespace {

using Segments = std::vector<std::string_view>;
using Keys = std::vector<const WeightKey*>;

Segments split(std::string_view name) {
  Segments segments;
  for (std::size_t dot = 0; dot != std::string_view::npos; name.remove_prefix(dot + 1)) {
    dot = name.find('.');
    segments.push_back(name.substr(0, dot));
  }
  return segments;
}

// DataParallel and DistributedDataParallel add the first; torch.compile adds the second.
bool is_wrapper(std::string_view segment) { return segment == "module" || segment == "_orig_mod"; }

// PEFT saves "lora_A.default.weight" as "lora_A.weight", and has a few other spellings.
void drop_default_adapter(Segments& segments) {
  if (segments == Segments{"prompt_encoder", "default", "embedding", "weight"})
    segments = {"prompt_embeddings"};
  for (std::size_t i = segments.size() - 1; i > 0; --i) {
    const std::string_view holder = segments[i - 1];
    const bool is_copy = holder == "modules_to_save";
    const bool is_pefts =
        is_copy || holder.starts_with("lora_") || segments.front() == "base_model";
    if (segments[i] != "default" || !is_pefts) continue;
    const auto adapter = segments.begin() + static_cast<std::ptrdiff_t>(i);
    segments.erase(adapter - (is_copy ? 1 : 0),
                   holder == "lora_magnitude_vector" ? segments.end() : adapter + 1);
    return;
  }
}

std::string without_wrappers(std::string_view name) {
  Segments segments = split(name);
  segments.erase(std::remove_if(segments.begin(), segments.end() - 1, is_wrapper),
                 segments.end() - 1);
  drop_default_adapter(segments);
  return fmt::format("{}", fmt::join(segments, "."));
}

// The wrappers around a whole model: those that all of its keys start with.
std::string outer_wrappers(const std::vector<WeightKey>& keys) {
  std::string prefix;
  if (keys.empty()) return prefix;
  for (const std::string_view segment : split(keys.front().name)) {
    const std::string longer = fmt::format("{}{}.", prefix, segment);
    const auto is_inside = [&](const WeightKey& key) { return key.name.starts_with(longer); };
    if (!is_wrapper(segment) || !std::ranges::all_of(keys, is_inside)) break;
    prefix = longer;
  }
  return prefix;
}

// Each saved key's name in the module. A submodule may really be called "module", so inner wrappers
// are ignored only for keys that have no exact match and then have just one.
std::vector<std::string> translate(const std::vector<WeightKey>& saved,
                                   const std::vector<WeightKey>& module) {
  std::set<std::string_view> unclaimed;
  for (const WeightKey& key : module) unclaimed.insert(key.name);
  const bool all_exact = std::ranges::all_of(
      saved, [&](const WeightKey& key) { return unclaimed.contains(key.name); });
  const std::size_t strip = all_exact ? 0 : outer_wrappers(saved).size();
  const std::string prefix = all_exact ? "" : outer_wrappers(module);

  std::vector<std::string> names;
  std::map<std::string, std::vector<std::size_t>> unmatched;
  for (const WeightKey& key : saved) {
    names.push_back(prefix + key.name.substr(strip));
    if (unclaimed.erase(names.back()) == 0) {
      unmatched[without_wrappers(key.name)].push_back(names.size() - 1);
    }
  }
  std::map<std::string, Segments> vacant;
  for (const std::string_view name : unclaimed) vacant[without_wrappers(name)].push_back(name);
  for (const auto& [bare, indices] : unmatched) {
    const Segments& places = vacant[bare];
    if (indices.size() == 1 && places.size() == 1) names[indices.front()] = places.front();
  }
  return names;
}

struct Rename {
  std::string from;
  std::string to;
  std::size_t shared = 0;  ///< Segments that the two keys have in common, at their start and end.
};

Rename difference(std::string_view saved, std::string_view wanted) {
  const Segments a = split(saved);
  const Segments b = split(wanted);
  const std::size_t most = std::min(a.size(), b.size());
  std::size_t tail = 0;
  while (tail < most && a[a.size() - 1 - tail] == b[b.size() - 1 - tail]) ++tail;
  std::size_t head = 0;
  while (head + tail < most && a[head] == b[head]) ++head;
  const auto middle = [&](const Segments& all) {
    return fmt::format("{}",
                       fmt::join(std::span(all).subspan(head, all.size() - head - tail), "."));
  };
  return {middle(a), middle(b), head + tail};
}

// Each missing key votes for the change that turns the most similar unexpected key into it.
std::string suggest_rename(const Keys& missing, const Keys& unexpected) {
  constexpr std::size_t kVoters = 50;
  std::map<std::pair<std::string, std::string>, int> votes;
  for (const WeightKey* wanted : std::span(missing).first(std::min(kVoters, missing.size()))) {
    Rename best;
    for (const WeightKey* saved : unexpected) {
      if (saved->shape != wanted->shape) continue;
      Rename rename = difference(saved->name, wanted->name);
      if (rename.shared > best.shared || (best.shared == 0 && unexpected.size() == 1)) {
        best = std::move(rename);
      }
    }
    if (!best.from.empty() || !best.to.empty()) ++votes[{best.from, best.to}];
  }
  if (votes.empty()) return "";
  const auto& [from, to] =
      std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; })->first;
  if (from.empty()) return fmt::format("\nThe file's keys seem to lack {}.", in_quotes(to));
  if (to.empty())
    return fmt::format("\nThe file's keys seem to have an extra {}.", in_quotes(from));
  return fmt::format("\nWas {} renamed to {}?", in_quotes(from), in_quotes(to));
}

std::string section(std::string_view title, const std::vector<std::string>& lines) {
  constexpr std::size_t kMostListed = 10;
  if (lines.empty()) return "";
  const auto listed = std::span(lines).first(std::min(kMostListed, lines.size()));
  return fmt::format("\n  {} ({}): {}{}", title, lines.size(), fmt::join(listed, ", "),
                     listed.size() < lines.size() ? ", ..." : "");
}

std::vector<std::string> quoted_names(const Keys& keys) {
  std::vector<std::string> names;
  for (const WeightKey* key : keys) names.push_back(in_quotes(key->name));
  return names;
}

std::vector<WeightKey> renamed(std::vector<WeightKey> keys, Selector& selector) {
  std::set<std::string_view> taken;
  for (WeightKey& key : keys) {
    key.name = selector.renamed(key.name);
    if (!taken.insert(key.name).second)
      throw FormatError("after the renaming, two of its keys would be " + in_quotes(key.name));
  }
  return keys;
}

// Before torch 0.4 there were no scalars, and torch still loads [1] into one.
bool fits(const WeightKey& saved, const WeightKey& target) {
  return !target.shape || saved.shape == target.shape ||
         (target.shape->empty() && saved.shape == Shape{1});
}

void refuse_to_fill_through_ties(const Keys& excluded, const std::set<std::size_t>& filled_ties,
                                 const std::vector<WeightKey>& module) {
  for (const WeightKey* key : excluded) {
    if (key->tie == 0 || !filled_ties.contains(key->tie)) continue;
    Keys names;
    for (const WeightKey& other : module) {
      if (other.tie == key->tie) names.push_back(&other);
    }
    throw MismatchError(fmt::format("{} is excluded, but {} are one tied tensor in the module",
                                    in_quotes(key->name), fmt::join(quoted_names(names), " and ")),
                        "Exclude all of them, or none");
  }
}

std::string describe_shapes(const WeightKey& saved, const WeightKey& target) {
  return fmt::format("{} is {} in the file and {} in the module", in_quotes(target.name),
                     saved.shape ? fmt::format("{}", *saved.shape) : "no tensor",
                     target.shape.value_or(Shape()));
}

}  // namespace

WeightMatch match_weights(const std::vector<WeightKey>& saved, const std::vector<WeightKey>& module,
                          const Selection& selection, bool skip_misshapen) {
  Selector selector(selection);
  const std::vector<WeightKey> new_keys =
      selection.rename.empty() ? std::vector<WeightKey>() : renamed(saved, selector);
  const std::vector<WeightKey>& keys = new_keys.empty() ? saved : new_keys;
  WeightMatch match;
  match.names = translate(keys, module);
  match.is_skipped.resize(saved.size());
  std::unordered_map<std::string_view, const WeightKey*> unfilled;
  for (const WeightKey& key : module) unfilled[key.name] = &key;

  Keys unexpected;
  std::vector<std::string> shapes;
  std::set<std::size_t> filled_ties;
  std::set<std::string_view> left_alone;
  Keys excluded;
  // A file may have a tied tensor under a name that is not included.
  std::set<std::size_t> included_ties;
  for (const WeightKey& key : module) {
    if (key.tie != 0 && !selection.include.empty() && selector.takes({key.name}))
      included_ties.insert(key.tie);
  }
  for (std::size_t i = 0; i < saved.size(); ++i) {
    const auto entry = unfilled.extract(match.names[i]);
    const WeightKey* target = entry.empty() ? nullptr : entry.mapped();
    const bool is_misshapen = target && !fits(keys[i], *target);
    const std::initializer_list<std::string> names{saved[i].name, keys[i].name, match.names[i]};
    const bool is_excluded = selector.excludes(names);
    const bool is_taken =
        selector.takes(names) || (target && !is_excluded && included_ties.contains(target->tie));
    match.is_skipped[i] = !is_taken || (skip_misshapen && is_misshapen);
    if (is_excluded && target) excluded.push_back(target);
    if (match.is_skipped[i] && target) {
      left_alone.insert(target->name);
    } else if (match.is_skipped[i]) {
      match.skipped.push_back(keys[i].name);
    } else if (!target) {
      unexpected.push_back(&keys[i]);
      match.unexpected.push_back(keys[i].name);
    } else {
      filled_ties.insert(target->tie);
      if (is_misshapen) match.misshapen.push_back(target->name);
      if (is_misshapen) shapes.push_back(describe_shapes(keys[i], *target));
    }
  }

  Keys missing;
  for (const WeightKey& key : module) {
    const bool is_unpaired = unfilled.contains(key.name);
    const bool is_left =
        left_alone.contains(key.name) || (is_unpaired && !selector.takes({key.name}));
    if (is_unpaired && selector.excludes({key.name})) excluded.push_back(&key);
    if (key.tie != 0 && filled_ties.contains(key.tie)) continue;
    if (is_left) {
      match.skipped.push_back(key.name);
    } else if (is_unpaired) {
      missing.push_back(&key);
      match.missing.push_back(key.name);
    }
  }
  selector.require_all_used();
  refuse_to_fill_through_ties(excluded, filled_ties, module);
  match.report = section("missing from the file", quoted_names(missing)) +
                 section("unexpected in the file", quoted_names(unexpected)) +
                 section("misshapen", shapes) + suggest_rename(missing, unexpected);
  return match;
}

}  // namespace tensorkeep
