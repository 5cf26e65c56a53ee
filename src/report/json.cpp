#include <cmath>

#include "base/json.hpp"
#include "inspect/outline.hpp"
#include "inspect/statistics.hpp"
#include "model/describe.hpp"
#include "model/places.hpp"
#include "tensorkeep/report.hpp"
#include "value/budget.hpp"

namespace tensorkeep {
namespace {

using Json = nlohmann::ordered_json;

std::string finish(const Json& json) { return dump_json(json, 2) + "\n"; }

Json plain_value(const Node& node) {
  if (node.is<None>()) return nullptr;
  if (const auto* flag = node.as<bool>()) return *flag;
  if (const auto* integer = node.as<std::int64_t>()) return *integer;
  if (const auto* text = node.as<Text>()) return text->utf8;
  const auto* number = node.as<double>();
  return number && std::isfinite(*number) ? Json(*number) : Json(describe(node));
}

Json tensor_json(const std::string& path, const Tensor& tensor) {
  return {{"name", path},
          {"dtype", dtype_name(tensor)},
          {"shape", tensor.shape},
          {"device", tensor.device},
          {"layout", name_of(tensor.layout)},
          {"bytes", tensor.nbytes()}};
}

Json sizes_json(const Outline& outline) {
  Json places = Json::array();
  for (const Share& share : largest_places(outline)) {
    places.push_back({{"name", share.path},
                      {"bytes", share.bytes},
                      {"unused_bytes", share.unused_bytes},
                      {"rest", share.is_rest}});
  }
  return {{"tensor_bytes", outline.tensor_bytes},
          {"unused_bytes", outline.root.unused_bytes},
          {"other_bytes", outline.other_bytes},
          {"largest", places}};
}

}  // namespace

std::string file_json(const File& file, const ShowOptions& options) {
  const Outline outline = outline_of(file.root());
  Json out{{"format", name_of(file.format)},
           {"bytes", file.size},
           {"shards", file.shards},
           {"checksums", file.has_checksums},
           {"metadata", nlohmann::json(file.metadata)},
           {"names", outline.names},
           {"dtypes", Json::object()},
           {"sizes", sizes_json(outline)},
           {"tensors", Json::array()},
           {"values", Json::array()}};
  for (const auto& [dtype, total] : outline.totals) {
    out["dtypes"][info(dtype).name] = {
        {"tensors", total.tensors}, {"elements", total.elements}, {"bytes", total.bytes}};
  }
  for (const auto& [path, node] : named_tensors(*file.graph.root())) {
    out["tensors"].push_back(tensor_json(path, *node->as<Tensor>()));
  }
  Budget budget({file.graph.root()});
  LeafCache leaves;
  for (const auto& [path, node] : places_of(*file.graph.root())) {
    if (!leaves.is_leaf(*node)) continue;
    // Text is given whole, each time that it occurs.
    budget.spend(kEntryCost + (node->is<Text>() ? long_length(*node) : 0), "its JSON");
    out["values"].push_back({{"name", path}, {"value", plain_value(*node)}});
  }
  if (!options.stats) return finish(out);
  Json& rows = out["statistics"] = Json::array();
  for (const Statistics& one : statistics_of(file.root())) {
    rows.push_back({{"name", one.path},
                    {"min", one.min},
                    {"max", one.max},
                    {"mean", one.mean},
                    {"std", one.deviation},
                    {"nan", one.nans},
                    {"inf", one.infinities}});
  }
  return finish(out);
}

std::string differences_json(const std::vector<Difference>& differences) {
  Json rows = Json::array();
  for (const auto& [kind, path, before, after, distance] : differences) {
    Json row{{"name", path}, {"kind", name_of(kind)}};
    if (!before.empty()) row["before"] = before;
    if (!after.empty()) row["after"] = after;
    if (distance) {
      row.update({{"elements", distance->elements},
                  {"changed", distance->changed},
                  {"max_absolute", distance->max_absolute},
                  {"relative", distance->relative}});
    }
    rows.push_back(std::move(row));
  }
  return finish({{"same", differences.empty()}, {"differences", rows}});
}

std::string conversion_json(const ConversionReport& report) {
  return finish({{"files", report.files},
                 {"uncast", report.kept_exact},
                 {"skipped", report.skipped},
                 {"lost", report.lost}});
}

}  // namespace tensorkeep
