#pragma once

#include <initializer_list>
#include <set>
#include <string>

#include "tensorkeep/select.hpp"
#include "tensorkeep/value.hpp"

namespace tensorkeep {

/// Applies a Selection to one name after another, and remembers which of its rules were of use.
class Selector {
 public:
  explicit Selector(const Selection& selection) : selection_(selection) {}

  std::string renamed(const std::string& name);

  /// For the names that one weight goes by.
  bool excludes(std::initializer_list<std::string> names);
  bool takes(std::initializer_list<std::string> names);

  /// Throws FormatError for a rule that no name has met. `where` is what the names came from.
  void require_all_used(std::string_view where = "it") const;

  const Selection& selection() const { return selection_; }

 private:
  bool matches(const std::vector<std::string>& patterns, std::initializer_list<std::string> names);

  const Selection& selection_;
  std::set<const std::string*> used_patterns_;
  bool has_renamed_ = false;
};

/// Of what DataParallel and torch.compile put before a whole model's names.
std::size_t length_of_wrappers(std::string_view name);

enum class UnusedRules : std::uint8_t { Refuse, Ignore };

/// Applies a selection to the dict that is the graph's root. The patterns reach into nested dicts,
/// and the renaming is of its own keys. Returns the paths of what it left out.
std::vector<std::string> select(Graph& graph, const Selection& selection,
                                UnusedRules unused = UnusedRules::Refuse);

}  // namespace tensorkeep
