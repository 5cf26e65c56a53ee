#include <algorithm>
#include <regex>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "api/whole_folder.hpp"
#include "base/limits.hpp"
#include "folders/file_list.hpp"
#include "folders/folder.hpp"
#include "folders/sharded.hpp"
#include "store/client.hpp"
#include "store/copy.hpp"
#include "tensorkeep/context.hpp"

namespace tensorkeep {
namespace {

using Kind = Directory::Status::Kind;

/// "checkpoint-500", "epoch=3-step=500-loss=0.12.ckpt" and "resnet50_000500.pt" all give 500.
std::optional<std::int64_t> step_in_name(const std::string& name) {
  // Neither the start of a fraction, as in "loss_step=0.25", nor of a word, but for "10k".
  static const std::string kNumber = R"((\d{1,15})(k?)(?![\da-z]|\.\d))";
  static const std::array kPatterns{
      std::regex("(?:step|iter|iteration)s?[-_=]?" + kNumber, std::regex::icase),
      std::regex("(?:checkpoint|ckpt|epoch)[-_=]?" + kNumber, std::regex::icase),
      std::regex("(?:^|[-_])" + kNumber + R"((?:\.[a-z]\w*)*$)", std::regex::icase)};
  for (const std::regex& pattern : kPatterns) {
    std::smatch match;
    if (std::regex_search(name, match, pattern))
      return std::stoll(match[1]) * (match[2].length() > 0 ? 1000 : 1);
  }
  return std::nullopt;
}

std::string name_of(const Address& address) {
  const std::filesystem::path path = address.label();
  return (path.has_filename() ? path : path.parent_path()).filename();
}

bool is_folder(const Address& address) {
  if (address.name.empty()) return true;
  const std::optional<Directory::Status> status = address.folder->status(address.name);
  if (!status) {
    throw PathError("there is no such file or folder", address.label(),
                    std::errc::no_such_file_or_directory);
  }
  return status->kind == Kind::Folder;
}

bool may_be_checkpoint(const std::string& name) {
  return names_checkpoint(name) || name.ends_with(".bin") || dcp::is_own_file(name);
}

/// Decides which step each input is, before anything is saved.
class Plan {
 public:
  void add_input(const Address& input) {
    if (input.step || (is_folder(input) && Store::exists(*input.as_folder())))
      fail(input, "it is a store. `tensorkeep copy` takes its steps");
    const std::optional<std::int64_t> step = step_in_name(name_of(input));
    if (is_folder(input) && !(step && is_one_checkpoint(input)) && add_run(input.as_folder()))
      return;
    if (!step) fail(input, "neither its name nor that of a checkpoint in it has a step's number");
    add(*step, input);
  }

  std::map<std::int64_t, Address> steps;
  std::vector<std::string> skipped;

 private:
  [[noreturn]] static void fail(const Address& input, const std::string& cause) {
    throw PathError(cause, input.label(), std::errc::invalid_argument);
  }

  /// Rather than a run that has a number in its name. "rng_state_0.pth" has one too.
  static bool is_one_checkpoint(const Address& folder) {
    const std::string name = name_of(folder);
    static const std::regex kStepFolder(R"((checkpoint|ckpt|step|global_step|iter)[-_=]?\d+)");
    const std::vector<std::string> names = folder.as_folder()->list();
    return std::regex_match(name, kStepFolder) || std::ranges::any_of(names, dcp::is_own_file);
  }

  bool add_run(const DirectoryPtr& run) {
    std::vector<std::string> names = run->list();
    std::ranges::sort(names);
    std::vector<std::string> others;
    bool has_steps = false;
    for (const std::string& name : names) {
      const Address entry{run, name};
      if (name.starts_with('.') || !run->status(name)) continue;
      const bool is_checkpoint =
          is_folder(entry) ? holds_checkpoint(*entry.as_folder()) : may_be_checkpoint(name);
      if (!is_checkpoint) continue;
      // The final model's shards are numbered too.
      const auto step = name.find("-of-") == std::string::npos ? step_in_name(name) : std::nullopt;
      if (step) add(*step, entry);
      if (!step) others.push_back(entry.label());
      has_steps |= step.has_value();
    }
    if (has_steps) skipped.insert(skipped.end(), others.begin(), others.end());
    return has_steps;
  }

  static bool holds_checkpoint(const Directory& folder) {
    return std::ranges::any_of(folder.list(), [](const std::string& name) {
      return may_be_checkpoint(name) || name == kTrainerStateName;
    });
  }

  void add(std::int64_t step, const Address& input) {
    const auto [first, is_new] = steps.try_emplace(step, input);
    if (is_new) return;
    fail(input, fmt::format("it would be step {}, and so would {}. Name the ones to import", step,
                            printable(first->second.label())));
  }
};

/// What transformers' Trainer logged at that step.
Metrics logged_metrics(const Directory& folder, std::int64_t step) {
  Metrics metrics;
  if (!folder.status(kTrainerStateName)) return metrics;
  const SourcePtr source = folder.open(kTrainerStateName);
  if (source->size() > limits::kHeaderBytes) return metrics;
  // Python writes these, which JSON does not have.
  static const std::regex kNotFinite(": (NaN|-?Infinity)");
  const auto state = nlohmann::json::parse(
      std::regex_replace(source->read_string(0, source->size()), kNotFinite, ": null"), nullptr,
      false);
  if (!state.contains("log_history")) return metrics;
  for (const auto& entry : state["log_history"]) {
    if (!entry.contains("step") || entry["step"] != step) continue;
    for (const auto& field : entry.items()) {
      if (field.value().is_number() && field.key() != "step") metrics[field.key()] = field.value();
    }
  }
  return metrics;
}

/// With all its chunks in one shard, so that it is resharded as any other is.
store::NamedValues distributed_values(const Directory& folder) {
  const dcp::Checkpoint checkpoint = dcp::open_checkpoint(folder, true);
  dcp::Catalog catalog = checkpoint.catalog;
  std::vector<dcp::ChunkOf> chunks;
  for (const dcp::Item& item : checkpoint.catalog.items) {
    for (const dcp::Chunk& chunk : item.chunks) chunks.push_back({&item, &chunk});
  }
  File file = dcp::open_chunks(checkpoint, chunks, true);
  std::vector<dcp::Piece> pieces;
  for (dcp::Item& item : catalog.items) {
    for (dcp::Chunk& chunk : item.chunks) {
      Node* value = file.root().as<List>()->items[pieces.size()];
      if (const auto* tensor = value->as<Tensor>()) item.dtype = tensor->dtype;
      pieces.push_back({item.key, chunk.offsets, value});
      chunk = {0, chunk.offsets, chunk.sizes};
    }
  }
  catalog = {.files = {"imported"}, .items = std::move(catalog.items)};
  file.graph.set_root(dcp::shard_value(file.graph, std::move(pieces)));
  return {{"imported", store::flatten(file.graph)},
          {dcp::kCatalogName, store::catalog_value(std::move(catalog))}};
}

store::NamedValues values_at(const Address& input) {
  if (!is_folder(input)) {
    const File file = open(input);
    if (file.format == Format::TorchScript || file.format == Format::Exported)
      throw FormatError("it is a program, of which a store would keep only the weights");
    return {{"", store::flatten(file.graph)}};
  }
  const DirectoryPtr folder = input.as_folder();
  if (folder->status(dcp::kCatalogName)) return distributed_values(*folder);
  return {{"", store::flatten(read_whole_folder(folder))}};
}

}  // namespace

CopyReport import_steps(const std::vector<Address>& inputs, Store& store, bool overwrite) {
  Plan plan;
  for (const Address& input : inputs) plan.add_input(input);
  const std::shared_ptr<store::Client> client = store.client();
  std::vector<store::Arrival> arrivals;
  for (const auto& [step, address] : plan.steps) {
    const Address& input = address;
    arrivals.push_back(
        {.number = step,
         .label = input.label(),
         .metrics = is_folder(input) ? logged_metrics(*input.as_folder(), step) : Metrics(),
         .values = [&input] { return values_at(input); }});
  }
  CopyReport report = store::receive(*client->folder, client->writer, arrivals, overwrite);
  report.skipped = std::move(plan.skipped);
  return report;
}

}  // namespace tensorkeep
