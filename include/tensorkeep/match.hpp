#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/error.hpp"
#include "tensorkeep/select.hpp"
#include "tensorkeep/value.hpp"

// Pairs the keys of a saved state dict with those of a module, and plans how to fill it.
namespace tensorkeep {

struct WeightKey {
  std::string name;
  std::optional<Shape> shape{};  ///< None if any will do, as for extra state or a lazy parameter.
  std::size_t tie = 0;           ///< Keys of a module with the same non-zero tie are one tensor.
};

struct WeightMatch {
  /// For each saved key, its name in the module: its own, with wrappers added or removed.
  std::vector<std::string> names;
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
  std::vector<std::string> misshapen;
  /// The keys of either side that were left out on request, and are in none of those lists.
  std::vector<std::string> skipped;
  std::vector<bool> is_skipped;  ///< For each saved key.
  /// All three lists and the likely rename, for an error. Empty if everything fits.
  std::string report;
};

/// Sees through "module." and "_orig_mod." on either side, and the name of PEFT's default adapter.
/// A tied tensor needs only one of its keys.
WeightMatch match_weights(const std::vector<WeightKey>& saved, const std::vector<WeightKey>& module,
                          const Selection& selection = {}, bool skip_misshapen = false);

/// A saved tensor, and the one of a module that it is about to be copied into.
struct Assignment {
  std::string name;
  Node* saved;
  std::optional<DType> dtype{};  ///< Of the module's tensor, or none if the module has no such key.
  std::size_t tie = 0;           ///< As in WeightKey.
  bool verify = false;           ///< Whether to check its checksums, even if nothing else reads it.
};

/// Throws MismatchError if the copies would change what was saved: tied keys hold different values,
/// a value is too large for its dtype, or quantized codes would become floats without their scales.
/// It reads only the data that it needs for that, or is asked to verify.
void check_assignments(const std::vector<Assignment>& assignments);

struct SavedWeight {
  std::string name;
  std::optional<Shape> shape{};  ///< None if it is no tensor.
  Node* tensor = nullptr;        ///< Null if its values are not to be looked at.
};

/// The entries of a state dict, such as find_weights() gives.
std::vector<SavedWeight> saved_weights(const Dict& state_dict);

struct ModuleWeight {
  std::string name;
  std::optional<Shape> shape{};  ///< As in WeightKey, and so is `tie`.
  std::size_t tie = 0;
  std::optional<DType> dtype{};  ///< None if it is no tensor.
  bool is_plain = false;         ///< Whether elements can be read straight into its memory.
};

struct FillRules {
  bool strict = true;  ///< Whether missing and unexpected keys are errors.
  /// The prefixes of submodules that may rename or reshape what they load, and so judge their own
  /// keys.
  std::vector<std::string> matching_themselves{};
  /// The prefixes of those that may alter the values, and so must be handed them as they are.
  std::vector<std::string> converting_themselves{};
  Selection selection{};
  bool skip_misshapen = false;
};

/// How to fill a module from saved weights. The graph of those must outlive it.
class FillPlan {
 public:
  /// One of the module's keys gets a saved value.
  struct Step {
    std::size_t target;  ///< An index into the module's weights.
    std::size_t source;  ///< An index into the saved ones.
    bool is_direct;      ///< Its elements can be read straight into place.
    bool is_repeat;      ///< An earlier step fills the same tied tensor.
  };

  enum class Fit : std::uint8_t {
    Fits,
    InDoubt,  ///< Only submodules that match their own keys have any that do not pair up.
    DoesNotFit,
  };

  /// Which checksums check() goes through, besides those of what it has to read anyway.
  enum class Verify : std::uint8_t { None, Direct, All };

  FillPlan(std::vector<SavedWeight> saved, std::vector<ModuleWeight> module, FillRules rules);

  Fit fit() const { return fit_; }
  const WeightMatch& match() const { return match_; }
  /// The error for a module that the weights do not fit.
  MismatchError mismatch() const;

  const std::vector<Step>& steps() const { return steps_; }
  /// The saved weights that the module has no key for, but that a submodule may take all the same.
  const std::vector<std::size_t>& offered() const { return offered_; }

  /// check_assignments() for all of it. Call it before the module changes.
  void check(Verify verify) const;

 private:
  void judge_fit();
  void plan_steps();

  std::vector<SavedWeight> saved_;
  std::vector<ModuleWeight> module_;
  FillRules rules_;
  WeightMatch match_;
  Fit fit_ = Fit::Fits;
  std::vector<Step> steps_;
  std::vector<std::size_t> offered_;
};

}  // namespace tensorkeep
