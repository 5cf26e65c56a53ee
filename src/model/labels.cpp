#include "model/labels.hpp"

#include <algorithm>
#include <array>

#include "value/budget.hpp"

namespace tensorkeep {
namespace {

constexpr std::string_view kBookkeeping =
    " callback callbacks loops hparams hyperparameters hyper ";
constexpr std::string_view kBookkeepingParts = " parameters datamodule initial ";

constexpr std::string_view kOptimizer =
    " optimizer optimizers optimiser optimisers optim optims scheduler schedulers sched ";
// These have other meanings beside other words: "opt_model" is a language model.
constexpr std::string_view kShortOptimizer = " opt opts adam adamw sgd amp ";
constexpr std::string_view kOptimizerOwners = " g d gen disc generator discriminator actor critic ";

constexpr std::string_view kSettings =
    " args arguments cfg conf config configs configuration flags hub meta metadata options "
    "settings ";
constexpr std::string_view kSettingsParts = " message model data run train training ";

constexpr std::string_view kRandom = " rng rngs random seed generator ";

constexpr std::string_view kMetrics =
    " acc accs accuracy accuracies ap auc auroc bleu cer dice epoch epochs err error errors f fid"
    " fitness history iou iter iteration iterations iters log logs loss losses lr lrs mae map "
    "meter meters"
    " metric metrics miou mse perplexity ppl prec precision psnr rate recall result results return"
    " returns reward rewards rmse rouge score scores ssim step steps time top updates wer ";
constexpr std::string_view kMetricQualifiers =
    " avg best count cur curr current dev episode eval global last latest num seen test total"
    " train trained training val valid validation ";
constexpr std::string_view kMetricParts =
    " all at class hist learning list m max mean min per running ";

constexpr std::string_view kWeights =
    " alpha beta bias biases center centers coef embed embedding embeddings gamma kernel logit "
    "param"
    " params parameters prototypes proxies scale sigma sigmas std temp temperature token tokens "
    "var vars weight"
    " weights ";
constexpr std::string_view kLayerWeights = " bias kernel weight ";

constexpr std::string_view kScales =
    " scale scales scaling amax zero zeros zp offset offsets codebook codebooks ";
// Ordinary weights, and the state of mixed precision.
constexpr std::string_view kOtherScales = " logit layer loss grad ";
// Not "quant" alone: an autoencoder has a quant_conv.
constexpr std::string_view kQuantization = " absmax qzeros qweight scb bitsandbytes ";

constexpr std::string_view kModel = " model module net network state sd weights ";
constexpr std::string_view kContainer = " state states dict dicts ";

bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
bool is_lower(char c) { return (c >= 'a' && c <= 'z') || (c & 0x80) != 0; }

bool contains(std::string_view vocabulary, const std::string& word) {
  return vocabulary.find(" " + word + " ") != std::string_view::npos;
}

}  // namespace

Label::Label(std::string_view text) {
  if (text.size() >= kShortString) text = text.substr(text.size() - kShortString);
  char previous = 0;
  for (const char c : text) {
    const bool continues =
        is_lower(c) ? is_lower(previous) || is_upper(previous) : is_upper(previous);
    previous = c;
    if (!is_upper(c) && !is_lower(c)) continue;
    if (!continues) words_.emplace_back();
    words_.back() += is_upper(c) ? static_cast<char>(c - 'A' + 'a') : c;
  }
}

bool Label::has_any(std::string_view vocabulary) const {
  return std::ranges::any_of(words_,
                             [&](const std::string& word) { return contains(vocabulary, word); });
}

bool Label::has_only(std::initializer_list<std::string_view> vocabularies) const {
  return std::ranges::all_of(words_, [&](const std::string& word) {
    return std::ranges::any_of(vocabularies,
                               [&](std::string_view words) { return contains(words, word); });
  });
}

bool Label::names_bookkeeping() const {
  return has_any(kBookkeeping) && has_only({kBookkeeping, kBookkeepingParts, kContainer}) &&
         words_.back() != "hyper";
}

bool Label::names_optimizer() const {
  return has_any(kOptimizer) || (has_any(" grad amp loss ") && has_any(" scaler ")) ||
         (has_any(kShortOptimizer) && has_only({kShortOptimizer, kOptimizerOwners, kContainer}));
}

bool Label::names_settings() const {
  return has_any(kSettings) && has_only({kSettings, kSettingsParts, kContainer}) &&
         words_.back() != "model";
}

bool Label::names_random_state() const {
  return has_any(kRandom) && (has_any(" rng rngs state states ") || has_only({" random seed "}));
}

bool Label::names_metrics() const {
  return has_any(kMetrics) && has_only({kMetrics, kMetricQualifiers, kMetricParts, kContainer});
}

bool Label::mentions_metric() const { return has_any(kMetrics) || has_any(kMetricQualifiers); }

bool Label::mentions_weight() const { return has_any(kWeights); }

bool Label::names_layer_weight() const {
  return !words_.empty() && contains(kLayerWeights, words_.back());
}

bool Label::names_norm_gain() const {
  return words_.size() > 1 && words_.back() == "scale" &&
         words_[words_.size() - 2].ends_with("norm");
}

bool Label::mentions_scale() const { return has_any(kScales) && !has_any(kOtherScales); }

bool Label::names_scales() const {
  return has_any(kScales) && has_only({kScales, kContainer, " weight "});
}

bool Label::mentions_quantization() const {
  return has_any(kQuantization) || (has_any(" quant ") && has_any(" map fake ")) ||
         std::ranges::search(words_, std::array{"quant", "state"}).size() == 2;
}

bool Label::names_model() const { return has_any(kModel) && has_only({kModel, kContainer}); }

}  // namespace tensorkeep
