#include "report/text.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "model/describe.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep {
namespace {

std::string shown_path(std::string_view path) { return path.empty() ? "(top)" : printable(path); }

/// Whether two places would be printed alike, but for their own labels.
bool look_alike(const Place& a, const Place& b) {
  if (a.same_as != b.same_as || !a.node != !b.node ||
      (a.node && describe(*a.node) != describe(*b.node)))
    return false;
  // Some writers shuffle their keys.
  const auto by_label = [](const Place& place) {
    std::vector<const Place*> children;
    for (const Place& child : place.children) children.push_back(&child);
    std::ranges::stable_sort(children, {}, &Place::label);
    return children;
  };
  return std::ranges::equal(by_label(a), by_label(b), [](const Place* x, const Place* y) {
    return x->label == y->label && ((x->is_detail && y->is_detail) || look_alike(*x, *y));
  });
}

// "layer9" is followed by "layer10".
bool is_next_label(const std::string& label, const std::string& next) {
  constexpr std::size_t kMostDigits = 9;
  const std::size_t start = label.find_last_not_of("0123456789") + 1;
  if (start == label.size() || label.size() - start > kMostDigits) return false;
  return next == fmt::format("{}{:0{}}", label.substr(0, start), std::stol(label.substr(start)) + 1,
                             label.size() - start);
}

class TreeRenderer {
 public:
  TreeRenderer(bool everything, Style style) : everything_(everything), style_(style) {}

  std::string render(const Place& root) {
    out_ = describe(*root.node) + "\n";
    render_children(root, "");
    return std::move(out_);
  }

 private:
  bool repeats(const Place& place, const Place& next) const {
    return !everything_ && !place.is_leaf && is_next_label(place.label, next.label) &&
           look_alike(place, next);
  }

  void render_children(const Place& parent, const std::string& indent) {
    std::vector<const Place*> shown;
    for (const Place& child : parent.children) {
      if (everything_ || !child.is_detail) shown.push_back(&child);
    }
    for (std::size_t first = 0, end = 1; first < shown.size(); first = end++) {
      while (end < shown.size() && repeats(*shown[end - 1], *shown[end])) ++end;
      const Place& place = *shown[first];
      const bool is_last = end == shown.size();
      out_ += style_.faint(indent + (is_last ? "└─ " : "├─ "));
      if (end - first == 1) {
        out_ += style_.bold(printable(place.label));
      } else {
        out_ += style_.bold(printable(place.label + ".." + shown[end - 1]->label)) +
                fmt::format(" ×{}", end - first);
      }
      if (place.node) out_ += fmt::format("  {}", describe(*place.node));
      if (!place.same_as.empty())
        out_ += style_.faint(fmt::format("  (same as {})", place.same_as));
      out_ += '\n';
      render_children(place, indent + (is_last ? "   " : "│  "));
    }
  }

  bool everything_;
  Style style_;
  std::string out_;
};

std::string number(double value) { return std::isnan(value) ? "-" : fmt::format("{:.4g}", value); }

std::string describe_change(const Difference& difference) {
  const auto& [kind, path, before, after, distance] = difference;
  std::string text = before.empty() || before == after ? after
                     : after.empty()                   ? before
                                                       : fmt::format("{} -> {}", before, after);
  if (distance && distance->changed > 0) {
    text +=
        fmt::format(": {} of {} differ, by at most {:.3g}, relative norm {:.3g}", distance->changed,
                    distance->elements, distance->max_absolute, distance->relative);
  }
  return text;
}

}  // namespace

std::string Style::paint(std::string_view code, std::string_view text) const {
  return colour ? fmt::format("\x1b[{}m{}\x1b[0m", code, text) : std::string(text);
}

std::string render_table(const std::vector<Row>& rows, std::string_view alignment, Style style) {
  // One long name does not widen every row.
  constexpr std::size_t kWidest = 80;
  std::vector<std::size_t> widths(alignment.size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], std::min(row[i].size(), kWidest));
  }
  std::string out;
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += alignment[i] == '<' ? fmt::format("{:<{}}  ", row[i], widths[i])
                                  : fmt::format("{:>{}}  ", row[i], widths[i]);
    }
    line.erase(line.find_last_not_of(' ') + 1);
    out += (&row == &rows.front() ? style.faint(line) : line) + "\n";
  }
  return out;
}

std::string render_tree(const Outline& outline, bool everything, Style style) {
  return TreeRenderer(everything, style).render(outline.root);
}

std::string headline(const File& file, const Outline& outline) {
  std::uint64_t tensors = 0;
  for (const auto& [dtype, total] : outline.totals) tensors += total.tensors;
  std::string text = fmt::format("{} with {} of data", count_of(tensors, "tensor"),
                                 human_bytes(outline.tensor_bytes));
  if (file.size == 0) return text;
  return fmt::format("{}; {} of {}{}, {} checksums", text, name_of(file.format),
                     human_bytes(file.size),
                     file.shards > 0 ? " in " + count_of(file.shards, "shard") : "",
                     file.has_checksums ? "with" : "without");
}

std::string render_totals(const File& file, const Outline& outline, Style style) {
  std::vector<Row> rows{{"dtype", "tensors", "elements", "size"}};
  for (const auto& [dtype, total] : outline.totals) {
    rows.push_back({std::string(info(dtype).name), std::to_string(total.tensors),
                    fmt::format("{}", fmt::group_digits(total.elements)),
                    human_bytes(total.bytes)});
  }
  std::string out = rows.size() > 1 ? render_table(rows, "<>>>", style) + "\n" : "";
  if (!outline.names.empty()) {
    out += style.faint("classes and functions") + "\n";
    for (const std::string& name : outline.names) out += printable(name) + "\n";
    out += '\n';
  }
  if (!file.metadata.empty()) {
    out += style.faint("metadata") + "\n";
    for (const auto& [key, value] : file.metadata)
      out += fmt::format("{}  {}\n", printable(key), in_quotes(value));
    out += '\n';
  }
  return out + headline(file, outline) + "\n";
}

std::string label_of(const Share& share) {
  if (share.is_rest && share.path.empty()) return "the rest";
  return shown_path(share.path) + (share.is_rest ? " (the rest)" : "");
}

std::string contents_of(const Share& share) {
  const Node* node = share.is_rest ? nullptr : share.place->node;
  std::string text = !node                ? ""
                     : node->is<Tensor>() ? dtype_and_shape(*node->as<Tensor>())
                                          : describe(*node);
  if (share.unused_bytes > 0)
    text += fmt::format("{}{} of unused storage", text.empty() ? "" : ", and ",
                        human_bytes(share.unused_bytes));
  return text;
}

std::string render_sizes(const File& file, const Outline& outline, Style style) {
  std::vector<Row> rows{{"size", "share", "place", "holds"}};
  for (const Share& share : largest_places(outline)) {
    const double percent =
        100 * static_cast<double>(share.bytes) / static_cast<double>(outline.root.bytes);
    rows.push_back({human_bytes(share.bytes), fmt::format("{:.1f}%", percent), label_of(share),
                    contents_of(share)});
  }
  const std::uint64_t overhead = file.size - std::min(file.size, outline.root.bytes);
  return render_table(rows, ">><<", style) + "\n" +
         render_table({{"size", "kind"},
                       {human_bytes(outline.tensor_bytes), "tensor data"},
                       {human_bytes(outline.root.unused_bytes), "unused parts of storages"},
                       {human_bytes(outline.other_bytes), "other data"},
                       {human_bytes(overhead), "headers, padding and encoding"}},
                      "><", style);
}

std::vector<Row> statistics_rows(const std::vector<Statistics>& all) {
  std::vector<Row> rows{{"tensor", "type", "min", "max", "mean", "std", "NaN", "Inf"}};
  for (const Statistics& one : all) {
    rows.push_back({shown_path(one.path), dtype_and_shape(*one.tensor), number(one.min),
                    number(one.max), number(one.mean), number(one.deviation),
                    std::to_string(one.nans), std::to_string(one.infinities)});
  }
  return rows;
}

std::string render_file(const File& file, const ShowOptions& options, Style style) {
  const Outline outline = outline_of(file.root());
  std::string out =
      options.sizes ? render_sizes(file, outline, style) : render_tree(outline, options.all, style);
  if (options.stats) {
    const std::vector<Row> rows = statistics_rows(statistics_of(file.root()));
    out += fmt::format("\n{}", render_table(rows, kStatisticsAlignment, style));
  }
  return out + "\n" +
         (options.sizes ? headline(file, outline) + "\n" : render_totals(file, outline, style));
}

std::string render_conversion(const ConversionReport& report) {
  std::string out;
  if (!report.kept_exact.empty()) {
    out += fmt::format("Left uncast, as quantized codes or their scales: {}, such as {}\n",
                       count_of(report.kept_exact.size(), "tensor"),
                       in_quotes(report.kept_exact.front()));
  }
  if (!report.skipped.empty()) {
    out += fmt::format("Skipped {}, such as {}\n", count_of(report.skipped.size(), "key"),
                       in_quotes(report.skipped.front()));
  }
  if (!report.lost.empty())
    out += fmt::format("Lost {}:\n", count_of(report.lost.size(), "tensor"));
  for (const std::string& path : report.lost) out += fmt::format("  {}\n", printable(path));
  return out;
}

std::string render_differences(const std::vector<Difference>& differences, Style style) {
  if (differences.empty()) return "No differences.\n";
  std::string out;
  std::map<Difference::Kind, std::size_t> counts;
  for (const Difference& difference : differences) {
    ++counts[difference.kind];
    std::string kind = fmt::format("{:8}", name_of(difference.kind));
    if (difference.kind == Difference::Kind::Added) kind = style.green(kind);
    if (difference.kind == Difference::Kind::Removed) kind = style.red(kind);
    out += fmt::format("{}  {}  {}\n", kind, style.bold(shown_path(difference.path)),
                       describe_change(difference));
  }
  std::vector<std::string> totals;
  for (const auto& [kind, count] : counts)
    totals.push_back(fmt::format("{} {}", count, name_of(kind)));
  return fmt::format("{}\n{}\n", out, fmt::join(totals, ", "));
}

}  // namespace tensorkeep
