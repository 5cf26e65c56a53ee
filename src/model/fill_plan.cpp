#include <algorithm>
#include <functional>
#include <unordered_map>

#include "base/scratch.hpp"
#include "tensorkeep/match.hpp"

namespace tensorkeep {
namespace {

bool is_under(std::string_view name, const std::vector<std::string>& prefixes) {
  return std::ranges::any_of(prefixes,
                             [&](const std::string& prefix) { return name.starts_with(prefix); });
}

WeightMatch match_of(const std::vector<SavedWeight>& saved, const std::vector<ModuleWeight>& module,
                     const FillRules& rules) {
  std::vector<WeightKey> saved_keys;
  std::vector<WeightKey> module_keys;
  for (const SavedWeight& weight : saved) saved_keys.push_back({weight.name, weight.shape});
  for (const ModuleWeight& weight : module)
    module_keys.push_back({weight.name, weight.shape, weight.tie});
  return match_weights(saved_keys, module_keys, rules.selection, rules.skip_misshapen);
}

template <class Names, class Name>
std::unordered_map<std::string_view, std::size_t> positions_of(const Names& all,
                                                               const Name& name_of) {
  std::unordered_map<std::string_view, std::size_t> positions;
  for (std::size_t i = 0; i < all.size(); ++i) positions[std::invoke(name_of, all[i])] = i;
  return positions;
}

}  // namespace

std::vector<SavedWeight> saved_weights(const Dict& state_dict) {
  std::vector<SavedWeight> saved;
  for (const auto& [key, value] : state_dict.pairs) {
    if (!key->is<Text>()) throw MismatchError("a state dict has a key that is not text");
    SavedWeight& weight = saved.emplace_back(SavedWeight{key->as<Text>()->utf8});
    if (!value->is<Tensor>()) continue;
    weight.shape = value->as<Tensor>()->shape;
    weight.tensor = value;
  }
  return saved;
}

FillPlan::FillPlan(std::vector<SavedWeight> saved, std::vector<ModuleWeight> module,
                   FillRules rules)
    : saved_(std::move(saved)),
      module_(std::move(module)),
      rules_(std::move(rules)),
      match_(match_of(saved_, module_, rules_)) {
  judge_fit();
  plan_steps();
}

MismatchError FillPlan::mismatch() const {
  return MismatchError("the weights do not fit the module:" + match_.report);
}

void FillPlan::judge_fit() {
  const auto note = [&](std::string_view name) {
    fit_ =
        std::max(fit_, is_under(name, rules_.matching_themselves) ? Fit::InDoubt : Fit::DoesNotFit);
  };
  for (const std::string& name : match_.misshapen) note(name);
  if (rules_.strict) {
    for (const std::string& name : match_.missing) note(name);
  }
  const auto targets = positions_of(module_, &ModuleWeight::name);
  for (std::size_t i = 0; i < saved_.size(); ++i) {
    const std::string& name = match_.names[i];
    if (targets.contains(name) || match_.is_skipped[i]) continue;
    if (rules_.strict) note(name);
    if (is_under(name, rules_.matching_themselves)) offered_.push_back(i);
  }
}

void FillPlan::plan_steps() {
  auto sources = positions_of(match_.names, std::identity());
  std::erase_if(sources, [&](const auto& source) { return match_.is_skipped[source.second]; });
  ScratchMap<std::size_t, std::size_t> source_of_tie;
  ScratchSet<std::size_t> converted_ties;
  for (const ModuleWeight& target : module_) {
    if (target.tie == 0) continue;
    if (const auto own = sources.find(target.name); own != sources.end())
      source_of_tie.try_emplace(target.tie, own->second);
    if (is_under(target.name, rules_.converting_themselves)) converted_ties.insert(target.tie);
  }

  ScratchMap<std::size_t, bool> is_tie_direct;
  for (std::size_t i = 0; i < module_.size(); ++i) {
    const ModuleWeight& target = module_[i];
    const auto own = sources.find(target.name);
    const auto tied = source_of_tie.find(target.tie);
    if (own == sources.end() && tied == source_of_tie.end()) continue;
    const std::size_t source = own != sources.end() ? own->second : tied->second;
    const Node* tensor = saved_[source].tensor;
    const bool can_be_direct =
        fit_ == Fit::Fits && target.is_plain && !converted_ties.contains(target.tie) && tensor &&
        is_plain(*tensor->as<Tensor>()) && saved_[source].shape == target.shape;
    const auto [first, is_first] = is_tie_direct.try_emplace(target.tie, can_be_direct);
    const bool is_repeat = target.tie != 0 && !is_first;
    steps_.push_back({i, source, is_repeat ? first->second : can_be_direct, is_repeat});
  }
}

void FillPlan::check(Verify verify) const {
  std::vector<bool> is_verified(saved_.size());
  for (const Step& step : steps_) {
    const bool is_wanted = verify == Verify::All || (verify == Verify::Direct && step.is_direct);
    if (is_wanted && !step.is_repeat) is_verified[step.source] = true;
  }
  const auto targets = positions_of(module_, &ModuleWeight::name);
  std::vector<Assignment> assignments;
  for (std::size_t i = 0; i < saved_.size(); ++i) {
    if (!saved_[i].tensor) continue;
    Assignment& assignment = assignments.emplace_back(
        Assignment{.name = saved_[i].name, .saved = saved_[i].tensor, .verify = is_verified[i]});
    if (match_.is_skipped[i]) continue;
    const DType own_dtype = saved_[i].tensor->as<Tensor>()->dtype;
    if (const auto target = targets.find(match_.names[i]); target != targets.end()) {
      assignment.dtype = module_[target->second].dtype.value_or(own_dtype);
      assignment.tie = module_[target->second].tie;
    }
    // A submodule may use a key that it has no tensor for. If it does not, being strict will tell.
    const bool may_be_used =
        rules_.strict && is_under(match_.names[i], rules_.converting_themselves);
    if (!assignment.dtype && may_be_used) assignment.dtype = own_dtype;
  }
  check_assignments(assignments);
}

}  // namespace tensorkeep
