#include "tensorkeep/report.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "report/text.hpp"
#include "tensorkeep/checkpoint.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep {
namespace {

constexpr std::string_view kStyle = R"(<style>
.tk{font:14px/1.45 system-ui,sans-serif;color:#1d2733;background:#fff;max-width:1100px;margin:auto;padding:16px}
.tk h1{font-size:22px;margin:0;overflow-wrap:anywhere}
.tk h2{font-size:15px;margin:24px 0 8px}
.tk p{margin:4px 0;color:#566373}
.tk pre{background:#f4f6f8;padding:12px;overflow:auto;font-size:12px}
.tk .map{position:relative;aspect-ratio:3}
.tk .map div{position:absolute;box-sizing:border-box;border:1px solid #fff;padding:3px 5px;overflow:hidden;font-size:12px;line-height:1.2;white-space:nowrap;container-type:size}
.tk .map span{display:block;white-space:normal;overflow-wrap:anywhere}
@container (max-height:44px) or ((max-height:76px) and (max-width:130px)){.tk .map span{white-space:nowrap;overflow:hidden;text-overflow:ellipsis;direction:rtl;text-align:left}.tk .map wbr{display:none}}
@container (max-height:28px){.tk .map b{display:none}}
@container (max-height:14px) or (max-width:52px){.tk .map span,.tk .map b{display:none}}
.tk .rows{overflow-x:auto}
.tk table{border-collapse:collapse;width:100%;font-size:13px;font-variant-numeric:tabular-nums}
.tk td,.tk th{padding:2px 8px;border-bottom:1px solid #e6eaee;text-align:right;white-space:nowrap}
.tk td:nth-child(-n+2),.tk th:nth-child(-n+2){text-align:left}
.tk td:first-child{white-space:normal;overflow-wrap:anywhere;min-width:16em}
.tk .bad{background:#fde3e1}
.tk svg{display:block;width:144px;height:22px;fill:#3b7dc4;margin-left:auto}
</style>)";

constexpr std::size_t kBins = 48;

std::string escaped(std::string_view text) {
  std::string out;
  for (const char letter : text) {
    switch (letter) {
      case '<': out += "&lt;"; break;
      case '>': out += "&gt;"; break;
      case '&': out += "&amp;"; break;
      case '"': out += "&quot;"; break;
      default: out += letter;
    }
  }
  return out;
}

/// escaped(), and free to break after each dot or underscore.
std::string breakable(std::string_view path) {
  std::string out;
  for (const char letter : escaped(path))
    (out += letter) += letter == '.' || letter == '_' ? "<wbr>" : "";
  return out;
}

/// In percent of the map's width and height.
struct Box {
  double left;
  double top;
  double width;
  double height;
};

std::string tile(const Share& share, const Box& box, const Outline& outline) {
  // Places under one top-level name share a hue.
  const auto is_above = [&](const Place& place) { return share.path.starts_with(place.label); };
  const auto& top = outline.root.children;
  const auto family = std::ranges::find_if(top, is_above) - top.begin();
  const std::string label = escaped(label_of(share));
  const std::string size = human_bytes(share.bytes);
  return fmt::format(
      R"html(<div style="left:{:.2f}%;top:{:.2f}%;width:{:.2f}%;height:{:.2f}%;background:hsl({} 60% {}%)" title="{}, {} {}"><span><bdi>{}</bdi></span><b>{}</b></div>)html",
      box.left, box.top, box.width, box.height, (210 + 137 * family) % 360, share.is_rest ? 90 : 80,
      label, size, escaped(contents_of(share)), breakable(label_of(share)), size);
}

// Halves the shares by weight, and the box across its longer side.
std::string tiles(std::span<const Share> shares, const Box& box, const Outline& outline) {
  constexpr double kAspect = 3;
  if (shares.size() <= 1) return shares.empty() ? "" : tile(shares.front(), box, outline);
  double total = 0;
  for (const Share& share : shares) total += static_cast<double>(share.bytes);
  std::size_t count = 1;
  double part = static_cast<double>(shares.front().bytes) / total;
  for (; count + 1 < shares.size() &&
         part + static_cast<double>(shares[count].bytes) / total / 2 < 0.5;
       ++count) {
    part += static_cast<double>(shares[count].bytes) / total;
  }
  Box first = box;
  Box second = box;
  if (box.width * kAspect > box.height * 1.5) {
    first.width *= part;
    second = {box.left + first.width, box.top, box.width - first.width, box.height};
  } else {
    first.height *= part;
    second = {box.left, box.top + first.height, box.width, box.height - first.height};
  }
  return tiles(shares.first(count), first, outline) + tiles(shares.subspan(count), second, outline);
}

std::string histogram(const Statistics& one) {
  constexpr double kHeight = 20;
  if (one.finite == 0) return "";
  const auto tallest = static_cast<double>(std::ranges::max(one.histogram));
  std::string path = fmt::format("M0 {}", kHeight);
  for (const std::uint64_t count : one.histogram) {
    // Rounded up, so that a lone outlier shows.
    path +=
        fmt::format("V{}h1", kHeight - std::ceil(kHeight * static_cast<double>(count) / tallest));
  }
  return fmt::format(
      R"(<svg viewBox="0 0 {0} {1}" preserveAspectRatio="none"><path d="{2}V{1}z"/></svg>)", kBins,
      kHeight, path);
}

std::string statistics_table(Node& root) {
  constexpr std::size_t kMostRows = 2000;
  std::vector<Statistics> all = statistics_of(root, kBins);
  // A Checkpoint's own record has the random states, whose statistics say nothing.
  std::erase_if(all, [](const Statistics& one) {
    return one.path.find(kCheckpointKey) != std::string::npos;
  });
  const std::size_t count = all.size();
  const auto is_bad = [](const Statistics& one) { return one.nans + one.infinities > 0; };
  if (count > kMostRows) {
    std::ranges::stable_partition(all, is_bad);
    all.resize(kMostRows);
  }
  const std::vector<Row> rows = statistics_rows(all);
  std::string out = R"(<div class="rows"><table><tr>)";
  for (const std::string& cell : rows.front()) out += fmt::format("<th>{}</th>", cell);
  out += "<th>from min to max</th></tr>\n";
  for (std::size_t i = 0; i < all.size(); ++i) {
    out += is_bad(all[i]) ? R"(<tr class="bad">)" : "<tr>";
    const Row& row = rows[i + 1];
    out += fmt::format("<td>{}</td>", breakable(row.front()));
    for (const std::string& cell : std::span(row).subspan(1))
      out += fmt::format("<td>{}</td>", escaped(cell));
    out += fmt::format("<td>{}</td></tr>\n", histogram(all[i]));
  }
  out += "</table></div>";
  if (count > kMostRows)
    out += fmt::format("<p>{} more are not listed. Those with NaN or Inf come first.</p>",
                       count - kMostRows);
  return out;
}

std::string element(const File& file, std::string_view heading, bool with_statistics) {
  const Outline outline = outline_of(*file.graph.root());
  return fmt::format(
      "{}\n<div class=\"tk\">{}<p>{}</p>\n<h2>Where the bytes are</h2>\n<div "
      "class=\"map\">{}</div>\n"
      "{}\n<h2>Structure</h2>\n<pre>{}\n{}</pre></div>\n",
      kStyle, heading, headline(file, outline),
      tiles(largest_places(outline), {0, 0, 100, 100}, outline),
      with_statistics ? "<h2>Values</h2>\n" + statistics_table(file.root()) : "",
      escaped(render_tree(outline, false, {})), escaped(render_totals(file, outline, {})));
}

}  // namespace

std::string render_html(const File& file, bool with_statistics) {
  return element(file, "", with_statistics);
}

std::string render_html_page(const File& file, std::string_view title) {
  const std::string name = escaped(printable(title));
  return fmt::format(
      "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">"
      "<meta name=\"viewport\" "
      "content=\"width=device-width\"><title>{}</title></head>\n<body>{}</body></html>\n",
      name, element(file, fmt::format("<h1>{}</h1>", name), true));
}

}  // namespace tensorkeep
