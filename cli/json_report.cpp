#include "json_report.hpp"

#include <cmath>

#include "base/json.hpp"
#include "model/describe.hpp"
#include "model/places.hpp"
#include "value/budget.hpp"

namespace tensorkeep::cli {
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
          {"dtype", info(tensor.dtype).name},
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

std::string show_json(const File& file, const Outline& outline,
                      const std::vector<Statistics>* statistics) {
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
  if (!statistics) return finish(out);
  Json& rows = out["statistics"] = Json::array();
  for (const Statistics& one : *statistics) {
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

std::string verify_json(const std::vector<Verdict>& verdicts, bool lists_files) {
  Json damage = Json::array();
  Json files = Json::array();
  bool has_checksums = true;
  for (const Verdict& verdict : verdicts) {
    for (const Damage& one : verdict.damage) {
      damage.push_back({{"names", one.names}, {"cause", one.cause}});
      if (lists_files) damage.back()["file"] = verdict.path.string();
    }
    files.push_back({{"file", verdict.path.string()}, {"status", name_of(verdict.status())}});
    if (!verdict.obstacle.empty()) files.back()["cause"] = verdict.obstacle;
    has_checksums &= verdict.has_checksums && verdict.obstacle.empty();
  }
  Json out{{"damaged", !damage.empty()}, {"checksums", has_checksums}, {"damage", damage}};
  if (lists_files) out["files"] = files;
  return finish(out);
}

std::string diff_json(const std::vector<Difference>& differences) {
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

std::string log_json(const std::vector<StepInfo>& steps) {
  Json rows = Json::array();
  for (const StepInfo& step : steps) {
    rows.push_back({{"step", step.step},
                    {"metrics", nlohmann::json(step.metrics)},
                    {"logical_bytes", step.logical_bytes},
                    {"stored_bytes", step.stored_bytes},
                    {"damaged", !step.damage.empty()}});
  }
  return finish({{"steps", rows}});
}

std::string prune_json(const PruneReport& report) {
  return finish({{"removed", report.removed},
                 {"kept", report.kept},
                 {"bytes_before", report.bytes_before},
                 {"bytes_after", report.bytes_after}});
}

std::string convert_json(const std::vector<std::filesystem::path>& files,
                         const ConversionReport& report) {
  Json names = Json::array();
  for (const auto& file : files) names.push_back(file.string());
  return finish({{"files", names}, {"uncast", report.kept_exact}});
}

}  // namespace tensorkeep::cli
