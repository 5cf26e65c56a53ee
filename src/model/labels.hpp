#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tensorkeep {

/// What the key or attribute name in a checkpoint says about the value under it. It goes by whole
/// words, so "optimizerG" names an optimizer and "optimized_model" does not.
class Label {
 public:
  explicit Label(std::string_view text);

  /// Where a framework keeps callbacks, loop progress or hyperparameters, which may hold anything.
  bool names_bookkeeping() const;
  /// An optimizer, a scheduler or a gradient scaler.
  bool names_optimizer() const;
  /// A script's arguments, its configuration or notes on the run.
  bool names_settings() const;
  bool names_random_state() const;
  /// A series of measurements or a group of them, such as "val_losses" or "metrics".
  bool names_metrics() const;
  /// Something that may be a measurement or a counter, if its value is a single number.
  bool mentions_metric() const;
  /// Something that is usually learned, such as "logit_scale".
  bool mentions_weight() const;
  /// What a layer calls its own tensors, such as "fc.bias".
  bool names_layer_weight() const;
  /// The learned gain of a normalisation, such as "query_norm.scale".
  bool names_norm_gain() const;
  /// The model as a whole, such as "state_dict".
  bool names_model() const;
  /// A scale or zero point of quantized codes, if there are any such codes.
  bool mentions_scale() const;
  /// A table of those.
  bool names_scales() const;
  /// Something that only a quantized model has, such as "absmax".
  bool mentions_quantization() const;

 private:
  /// A vocabulary is a list of words with a space before and after each.
  bool has_any(std::string_view vocabulary) const;
  bool has_only(std::initializer_list<std::string_view> vocabularies) const;

  std::vector<std::string> words_;  ///< In lower case, without digits.
};

}  // namespace tensorkeep
