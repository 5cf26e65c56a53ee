#include <algorithm>
#include <map>
#include <unordered_map>

#include <fmt/format.h>

#include "folders/sharded.hpp"
#include "io/parallel.hpp"
#include "model/describe.hpp"
#include "model/places.hpp"
#include "model/quantization.hpp"
#include "tensorkeep/context.hpp"
#include "tensorkeep/convert.hpp"
#include "value/expansion.hpp"
#include "value/numbers.hpp"
#include "value/overflow.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

/// One input's real numbers, in row-major order.
struct Term {
  std::string label;
  StoragePtr values;
  DType dtype;
};

class MeanStorage final : public Storage {
 public:
  MeanStorage(std::vector<Term> terms, DType dtype) : terms_(std::move(terms)), dtype_(dtype) {}

  std::uint64_t size() const override {
    return terms_.front().values->size() / info(terms_.front().dtype).size * info(dtype_).size;
  }

  Access access() const override {
    Access access = Access::Parallel;
    for (const Term& term : terms_) access = combine(access, term.values->access());
    return access;
  }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    constexpr std::size_t kMostNumbers = 512 << 10;
    const std::uint64_t step = std::min(step_bytes(access()) / sizeof(float), kMostNumbers);
    const std::uint64_t width = info(dtype_).size;
    std::vector<double> sums;
    std::vector<std::byte> bytes;
    while (!out.empty()) {
      // A read may start or end inside a number.
      const std::uint64_t skip = offset % width;
      sums.assign(std::min((skip + out.size() + width - 1) / width, step), -0.0);
      for (const Term& term : terms_) add(term, offset / width, sums, bytes);
      for (double& sum : sums) sum /= static_cast<double>(terms_.size());
      bytes.resize(sums.size() * width);
      encode(dtype_, sums, bytes);
      const std::size_t used = std::min<std::size_t>(out.size(), bytes.size() - skip);
      std::copy_n(bytes.data() + skip, used, out.data());
      out = out.subspan(used);
      offset += used;
    }
  }

  void verify_range(std::uint64_t /*offset*/, std::uint64_t /*count*/) const override {
    for (const Term& term : terms_) in_file(term.label, [&] { term.values->verify(); });
  }

 private:
  static void add(const Term& term, std::uint64_t first, std::span<double> sums,
                  std::vector<std::byte>& bytes) {
    constexpr std::size_t kNumbersInCache = 4096;
    const std::size_t width = info(term.dtype).size;
    bytes.resize(sums.size() * width);
    in_file(term.label, [&] { term.values->read(first * width, bytes); });
    thread_local std::vector<double> values;
    for (std::size_t at = 0; at < sums.size(); at += kNumbersInCache) {
      const std::size_t count = std::min(kNumbersInCache, sums.size() - at);
      decode(term.dtype, std::span(bytes).subspan(at * width, count * width), values);
      std::ranges::transform(values, sums.subspan(at), sums.subspan(at).begin(), std::plus());
    }
  }

  std::vector<Term> terms_;
  DType dtype_;
};

/// The dtype of each real number in an element, if those can be averaged.
std::optional<DType> number_dtype(DType dtype) {
  if (dtype == DType::Complex32) return DType::Float16;
  if (dtype == DType::Complex64) return DType::Float32;
  if (dtype == DType::Complex128) return DType::Float64;
  return is_castable(dtype) ? std::optional(dtype) : std::nullopt;
}

using Inputs = std::vector<std::pair<std::string, const Graph*>>;

class Averager {
 public:
  Averager(const Inputs& inputs, const Conversion& conversion)
      : inputs_(inputs), conversion_(conversion) {
    for (const auto& [label, graph] : inputs) {
      in_file(label, [this, graph = graph] { add_input(*graph->root()); });
    }
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      for (const auto& weight : weights_[i]) {
        if (weights_.back().contains(weight.first)) continue;
        in_file(inputs[i].first, [&] {
          throw MismatchError(
              fmt::format("it has {}, which {} lacks", in_quotes(weight.first), last_label()));
        });
      }
    }
  }

  Graph run() {
    Graph result;
    result.set_root(Copier(result).copy(*inputs_.back().second->root()));
    for (auto& [key, value] : result.root()->as<Dict>()->pairs) {
      const std::string& name = key->as<Text>()->utf8;
      const Items weights = weights_named(name);
      const auto* tensor = value->as<Tensor>();
      if (tensor && is_integer(tensor->dtype) && tensor->shape.size() > 1 &&
          name.ends_with("weight"))
        throw MismatchError(in_quotes(name) + " is a weight of integers, which have no mean");
      if (tensor && (!is_plain(*tensor) || number_dtype(tensor->dtype)))
        value = result.add(mean_of(name, weights));
    }
    return result;
  }

 private:
  std::string last_label() const { return printable(inputs_.back().first); }

  void add_input(Node& root) {
    if (!has_text_keys(root.as<Dict>())) throw MismatchError("it is not a state dict");
    check_expansion(root);
    if (is_quantized(places_of(root)))
      throw MismatchError("its weights are quantized, and the mean of their codes means nothing");
    auto& by_name = weights_.emplace_back();
    for (const auto& [key, value] : root.as<Dict>()->pairs) by_name[key->as<Text>()->utf8] = value;
  }

  /// One from each input, all alike.
  Items weights_named(const std::string& name) const {
    const Node& last = *weights_.back().at(name);
    Items weights;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      in_file(inputs_[i].first, [&] {
        const auto found = weights_[i].find(name);
        if (found == weights_[i].end())
          throw MismatchError(
              fmt::format("it lacks {}, which {} has", in_quotes(name), last_label()));
        if (!are_alike(*found->second, last)) {
          throw MismatchError(fmt::format("its {} is {}, and that of {} is {}", in_quotes(name),
                                          describe(*found->second), last_label(), describe(last)));
        }
        weights.push_back(found->second);
      });
    }
    return weights;
  }

  static bool are_alike(const Node& one, const Node& other) {
    const auto* a = one.as<Tensor>();
    const auto* b = other.as<Tensor>();
    if (!a || !b) return !a && !b;
    return a->shape == b->shape &&
           (a->dtype == b->dtype || (is_castable(a->dtype) && is_castable(b->dtype)));
  }

  Tensor mean_of(const std::string& name, const Items& weights) {
    const Tensor& last = *weights.back()->as<Tensor>();
    std::vector<Term> terms;
    std::vector<View> views;
    DType dtype = last.dtype;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const Tensor& tensor = *weights[i]->as<Tensor>();
      if (!is_plain(tensor))
        throw MismatchError(in_quotes(name) + " is no ordinary tensor, and cannot be averaged");
      terms.push_back(
          {inputs_[i].first, row_major(tensor), number_dtype(tensor.dtype).value_or(dtype)});
      views.emplace_back(tensor.storage.get(), tensor.offset, tensor.dtype, tensor.shape,
                         tensor.strides, tensor.conjugated, tensor.negated);
      // One that holds both.
      if (tensor.dtype != dtype && dtype != DType::Float64)
        dtype = tensor.dtype == DType::Float64 ? DType::Float64 : DType::Float32;
    }
    const DType wanted = is_castable(dtype) ? conversion_.dtype.value_or(dtype) : dtype;
    // What is tied in every input stays tied.
    StoragePtr& mean = means_[views];
    if (!mean && wanted == dtype) {
      mean = std::make_shared<MeanStorage>(std::move(terms), number_dtype(dtype).value_or(dtype));
    } else if (!mean) {
      mean = std::make_shared<MeanStorage>(std::move(terms), DType::Float64);
      if (!conversion_.allow_overflow)
        mean = refuse_overflow(mean, DType::Float64, wanted, in_quotes(name),
                               Remedy::Action::AllowOverflow);
      mean = cast(mean, DType::Float64, wanted);
    }
    return {.dtype = wanted,
            .shape = last.shape,
            .strides = contiguous_strides(last.shape),
            .storage = mean};
  }

  using View = std::tuple<const Storage*, std::int64_t, DType, Shape, Shape, bool, bool>;

  const Inputs& inputs_;
  const Conversion& conversion_;
  std::vector<std::unordered_map<std::string_view, Node*>> weights_;  ///< Of each input.
  std::map<std::vector<View>, StoragePtr> means_;
};

}  // namespace

Graph average(const Inputs& labelled_state_dicts, const Conversion& conversion) {
  if (labelled_state_dicts.empty()) throw std::invalid_argument("there is nothing to average");
  return Averager(labelled_state_dicts, conversion).run();
}

}  // namespace tensorkeep
