#include "tensorkeep/inspect.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <unordered_map>

#include <fmt/format.h>

#include "inspect/canonical.hpp"
#include "inspect/digest.hpp"
#include "io/parallel.hpp"
#include "model/describe.hpp"
#include "model/places.hpp"
#include "tensorkeep/context.hpp"
#include "tensorkeep/text.hpp"
#include "value/expansion.hpp"
#include "value/number_kernels.hpp"
#include "value/numbers.hpp"
#include "value/views.hpp"

namespace tensorkeep {
namespace {

using Kind = Difference::Kind;

struct Sums {
  std::uint64_t changed = 0;
  double max_absolute = 0;
  double change_squared = 0;
  double before_squared = 0;

  void note_change(double size) {
    if (!std::isnan(max_absolute) && !(size <= max_absolute)) max_absolute = size;
  }
};

/// Two tensors of one shape, whose values come in the same order.
struct Comparison {
  std::size_t difference;
  std::uint64_t elements;
  std::array<DType, 2> dtypes;
  std::array<StoragePtr, 2> values;
};

// Complex and packed elements are two numbers each, so they compare only with their like.
int numbers_in(DType dtype) {
  return info(dtype).category == Category::Complex || dtype == DType::Float4E2M1FNx2 ? 2 : 1;
}

using ByteSpan = std::span<const std::byte>;

/// Some elements of one side, and their numbers.
struct Elements {
  ByteSpan bytes;
  std::vector<double> numbers;
};

// By their bits where possible, here and below: a double cannot tell large integers apart.
void compare_one_by_one(const Comparison& pair, const Elements& a, const Elements& b, Sums& sums) {
  const std::size_t width = info(pair.dtypes[0]).size;
  const std::size_t numbers = numbers_in(pair.dtypes[0]);
  for (std::size_t i = 0; i < a.bytes.size() / width; ++i) {
    bool changed = pair.dtypes[0] == pair.dtypes[1] &&
                   std::memcmp(&a.bytes[i * width], &b.bytes[i * width], width) != 0;
    for (std::size_t k = i * numbers; k < (i + 1) * numbers; ++k) {
      const double before = a.numbers[k];
      const double after = b.numbers[k];
      sums.before_squared += std::isfinite(before) ? before * before : 0;
      if (before == after || (std::isnan(before) && std::isnan(after))) continue;
      const double change = std::abs(after - before);
      sums.note_change(change);
      sums.change_squared += change * change;
      changed = true;
    }
    sums.changed += changed ? 1 : 0;
  }
}

void compare_step(const Comparison& pair, ByteSpan before, ByteSpan after, Sums& sums) {
  thread_local Elements a;
  thread_local Elements b;
  decode(pair.dtypes[0], a.bytes = before, a.numbers);
  decode(pair.dtypes[1], b.bytes = after, b.numbers);
  const kernels::Changes changes = kernels::sum_changes(a.numbers, b.numbers);
  if (numbers_in(pair.dtypes[0]) > 1 || !std::isfinite(changes.squares + changes.squares_before))
    return compare_one_by_one(pair, a, b, sums);
  sums.changed += pair.dtypes[0] == pair.dtypes[1]
                      ? kernels::count_unequal(before, after, info(pair.dtypes[0]).size)
                      : changes.count;
  sums.note_change(changes.largest);
  sums.change_squared += changes.squares;
  sums.before_squared += changes.squares_before;
}

Sums compare_range(const Comparison& pair, std::uint64_t first, std::uint64_t count,
                   Buffer& buffer) {
  constexpr std::uint64_t kStep = 1024;  // As doubles, both sides fit in the first-level cache.
  const std::uint64_t a_width = info(pair.dtypes[0]).size;
  const std::uint64_t b_width = info(pair.dtypes[1]).size;
  const auto both = buffer.take(count * (a_width + b_width));
  const auto a = both.first(count * a_width);
  const auto b = both.subspan(a.size());
  pair.values[0]->read(first * a_width, a);
  pair.values[1]->read(first * b_width, b);
  Sums sums;
  for (std::uint64_t at = 0; at < count; at += kStep) {
    const std::uint64_t size = std::min(kStep, count - at);
    compare_step(pair, a.subspan(at * a_width, size * a_width),
                 b.subspan(at * b_width, size * b_width), sums);
  }
  return sums;
}

void measure(const std::vector<Comparison>& pairs, std::vector<Difference>& differences) {
  struct Task {
    const Comparison* pair;
    std::uint64_t first;
    std::uint64_t count;
    Sums sums{};
  };
  std::vector<Task> tasks;
  Access access = Access::Parallel;
  for (const Comparison& pair : pairs) {
    const std::uint64_t step =
        step_bytes(combine(pair.values[0]->access(), pair.values[1]->access())) /
        std::max(info(pair.dtypes[0]).size, info(pair.dtypes[1]).size);
    for (std::uint64_t first = 0; first < pair.elements; first += step) {
      tasks.push_back({&pair, first, std::min(step, pair.elements - first)});
    }
    for (const StoragePtr& values : pair.values) access = combine(access, values->access());
  }
  parallel_for(tasks.size(), worker_count(access), [&](std::size_t i, Buffer& buffer) {
    tasks[i].sums = compare_range(*tasks[i].pair, tasks[i].first, tasks[i].count, buffer);
  });

  auto task = tasks.begin();
  for (const Comparison& pair : pairs) {
    Difference& difference = differences[pair.difference];
    for (const std::size_t side : {0, 1}) {
      with_context(
          [&] {
            return fmt::format("the {} file: {}", side == 0 ? "first" : "second",
                               in_quotes(difference.path));
          },
          [&] { pair.values[side]->verify(); });
    }
    Sums total;
    for (; task != tasks.end() && task->pair == &pair; ++task) {
      total.changed += task->sums.changed;
      total.note_change(task->sums.max_absolute);
      total.change_squared += task->sums.change_squared;
      total.before_squared += task->sums.before_squared;
    }
    const double relative =
        total.change_squared == 0 ? 0 : std::sqrt(total.change_squared / total.before_squared);
    difference.distance = {pair.elements, total.changed, total.max_absolute, relative};
  }
}

std::string describe_for_diff(const Node& node) {
  const auto* tensor = node.as<Tensor>();
  if (!tensor) return describe(node);
  if (tensor->is_array()) return dtype_and_shape(*tensor) + " ndarray";
  if (tensor->layout != Layout::Strided)
    return fmt::format("{} {}", dtype_and_shape(*tensor), name_of(tensor->layout));
  return dtype_and_shape(*tensor) + (tensor->storage ? "" : " meta");
}

bool can_compare(const Tensor& a, const Tensor& b) {
  const bool is_packed = info(a.dtype).packing > 1 || info(b.dtype).packing > 1;
  return a.storage && b.storage &&
         (a.dtype == b.dtype || (!is_packed && numbers_in(a.dtype) == numbers_in(b.dtype)));
}

Comparison comparison_of(std::size_t difference, const Tensor& a, const Tensor& b) {
  // Any order will do, and the one that they are stored in is the fastest.
  const Shape strides =
      a.is_dense() && a.strides == b.strides ? a.strides : contiguous_strides(a.shape);
  const StoragePtr before = values_of(a, strides);
  return {difference,
          before->size() / info(a.dtype).size,
          {a.dtype, b.dtype},
          {before, values_of(b, strides)}};
}

/// Places that may differ, which are measured many at a time.
class Candidates {
 public:
  void add(Difference certain) { candidates_.push_back(std::move(certain)); }

  void add_tensors(Difference difference, const Tensor& before, const Tensor& after) {
    comparisons_.push_back(comparison_of(candidates_.size(), before, after));
    add(std::move(difference));
  }

  /// These are compared by their digests.
  void add_leaves(Difference difference, Node& before, Node& after) {
    leaves_.push_back(candidates_.size());
    old_leaves_.push_back(&before);
    new_leaves_.push_back(&after);
    add(std::move(difference));
  }

  bool is_full() const {
    constexpr std::size_t kMostTensors = 4096;
    return comparisons_.size() >= kMostTensors;
  }

  /// Moves those that do differ to `differences`, and starts again.
  void settle(std::vector<Difference>& differences) {
    std::vector<bool> is_equal(candidates_.size());
    measure(comparisons_, candidates_);
    for (const Comparison& pair : comparisons_) {
      const Difference& measured = candidates_[pair.difference];
      is_equal[pair.difference] =
          measured.distance && measured.distance->changed == 0 && measured.before == measured.after;
    }
    const std::vector<std::string> before = digests_of_leaves(old_leaves_);
    const std::vector<std::string> after = digests_of_leaves(new_leaves_);
    for (std::size_t i = 0; i < before.size(); ++i) is_equal[leaves_[i]] = before[i] == after[i];
    for (std::size_t i = 0; i < candidates_.size(); ++i) {
      if (!is_equal[i]) differences.push_back(std::move(candidates_[i]));
    }
    *this = {};
  }

 private:
  std::vector<Difference> candidates_;
  std::vector<Comparison> comparisons_;
  std::vector<std::size_t> leaves_;  ///< Among the candidates.
  Items old_leaves_;
  Items new_leaves_;
};

std::vector<Difference> diff_canonical(Node& before, Node& after) {
  check_expansion(before);
  check_expansion(after);
  const std::vector<NamedNode> new_places = places_of(after);
  std::unordered_map<std::string_view, Node*> unmatched;
  for (const auto& [path, node] : new_places) unmatched[path] = node;

  std::vector<Difference> differences;
  Candidates candidates;
  LeafCache old_leaves;
  LeafCache new_leaves;
  for (const auto& [path, old] : places_of(before)) {
    const auto match = unmatched.extract(path);
    if (match.empty()) {
      candidates.add({Kind::Removed, path, describe_for_diff(*old), ""});
      continue;
    }
    Node& now = *match.mapped();
    Difference difference{Kind::Changed, path, describe_for_diff(*old), describe_for_diff(now)};
    const Tensor* a = old->as<Tensor>();
    const Tensor* b = now.as<Tensor>();
    if (a && b && a->shape != b->shape) {
      difference.kind = Kind::Reshaped;
      candidates.add(std::move(difference));
    } else if (a && b && can_compare(*a, *b)) {
      candidates.add_tensors(std::move(difference), *a, *b);
    } else if (old_leaves.is_leaf(*old) && new_leaves.is_leaf(now)) {
      candidates.add_leaves(std::move(difference), *old, now);
    } else if (difference.before != difference.after) {
      candidates.add(std::move(difference));
    }
    if (candidates.is_full()) candidates.settle(differences);
  }
  candidates.settle(differences);
  for (const auto& [path, node] : new_places) {
    if (unmatched.contains(path))
      differences.push_back({Kind::Added, path, "", describe_for_diff(*node)});
  }
  return differences;
}

}  // namespace

std::string_view name_of(Kind kind) {
  constexpr std::array kNames{"added", "removed", "reshaped", "changed"};
  return kNames[static_cast<std::size_t>(kind)];
}

std::vector<Difference> diff(Node& before, Node& after) {
  std::array<Graph, 2> copies;
  const auto canonical = [](Node& root, Graph& copy) -> Node& {
    return has_other_spellings(root) ? *(copy = canonical_form(root)).root() : root;
  };
  return diff_canonical(canonical(before, copies[0]), canonical(after, copies[1]));
}

}  // namespace tensorkeep
