#include "folders/sharded.hpp"

#include <algorithm>
#include <regex>
#include <set>
#include <unordered_map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/json.hpp"
#include "base/limits.hpp"
#include "tensorkeep/context.hpp"
#include "tensorkeep/text.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

using nlohmann::json;

struct Index {
  std::map<std::string, std::vector<std::string>> keys_by_shard;
  std::vector<std::string> order;
};

Index parse_index(const Source& source) {
  check_index_size(source.size());
  const json index = json::parse(source.read_string(0, source.size()), nullptr, false);
  if (index.is_discarded())
    throw CorruptError("it starts as the JSON of an index, but is truncated or malformed");
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) {
    throw FormatError("it is JSON, but not a checkpoint or the index of one: it has no weight_map");
  }
  Index result;
  for (const auto& [key, shard] : map->items()) {
    if (!shard.is_string()) throw CorruptError("it names no file for " + in_quotes(key));
    if (!is_inside_folder(shard.get_ref<const std::string&>())) {
      throw FormatError(fmt::format("it names the shard {}, which is outside its folder",
                                    in_quotes(shard.get<std::string>())));
    }
    result.keys_by_shard[shard].push_back(key);
  }
  // The order is a nicety, so another version of our note is ignored.
  const json::json_pointer version("/metadata/tensorkeep/version");
  const json::json_pointer order("/metadata/tensorkeep/order");
  if (index.contains(version) && index[version] == kIndexVersion && index.contains(order)) {
    for (const json& key : index[order]) {
      if (key.is_string()) result.order.push_back(key);
    }
  }
  return result;
}

/// None if a salvage finds it missing or past saving.
std::optional<File> read_shard(const Directory& folder, const std::string& name,
                               const ReadOptions& options) {
  try {
    return read_whole_file(folder.open(name), options);
  } catch (const Error&) {
    if (!options.salvage) throw;
  } catch (const std::filesystem::filesystem_error& error) {
    if (!options.salvage || !is_missing(error)) throw;
  }
  return std::nullopt;
}

// Moves a shard's entries to `merged`, which belongs to `whole`.
void merge_shard(File shard, const std::vector<std::string>& promised, File& whole, Dict& merged,
                 std::set<std::string_view>& seen) {
  if (!has_text_keys(shard.graph.root()->as<Dict>())) throw FormatError("it is not a state dict");
  const Dict& dict = *Copier(whole.graph).copy(*shard.graph.root())->as<Dict>();
  std::set<std::string_view> own_keys;
  for (const auto& [key, value] : dict.pairs) own_keys.insert(key->as<Text>()->utf8);
  for (const std::string& key : promised) {
    if (!own_keys.contains(key))
      throw CorruptError(fmt::format("it lacks {}, which the index says it has", in_quotes(key)));
  }
  for (const std::string_view key : own_keys) {
    if (!seen.insert(key).second)
      throw CorruptError(in_quotes(key) + " is in an earlier shard too");
  }
  merged.pairs.insert(merged.pairs.end(), dict.pairs.begin(), dict.pairs.end());
  merged.ordered |= dict.ordered;
  if (!merged.attributes) merged.attributes = dict.attributes;
  whole.format = shard.format;
  whole.has_checksums &= shard.has_checksums;
  whole.size += shard.size;
  whole.version += shard.version + "\n";
  whole.metadata.merge(shard.metadata);
  std::ranges::move(shard.unused, std::back_inserter(whole.unused));
}

}  // namespace

void check_index_size(std::uint64_t size) {
  if (size <= limits::kHeaderBytes) return;
  throw FormatError(fmt::format("an index of shards that takes {} is past the limit of {}",
                                human_bytes(size), human_bytes(limits::kHeaderBytes)));
}

bool has_text_keys(const Dict* dict) {
  return dict && std::ranges::all_of(
                     dict->pairs, [](const auto& pair) { return pair.first->template is<Text>(); });
}

File read_sharded(const Source& index, const Directory& folder, const ReadOptions& options) {
  const Index parsed = parse_index(index);
  if (parsed.keys_by_shard.empty()) throw CorruptError("it is an index that lists no weights");
  File whole{.has_checksums = true, .shards = parsed.keys_by_shard.size()};
  Dict merged;
  std::set<std::string_view> seen;
  for (const auto& shard : parsed.keys_by_shard) {
    std::optional<File> file;
    with_context([&] { return "shard " + in_quotes(shard.first); },
                 [&] {
                   file = read_shard(folder, shard.first, options);
                   if (file) merge_shard(std::move(*file), shard.second, whole, merged, seen);
                 });
    if (!file) whole.lost.insert(whole.lost.end(), shard.second.begin(), shard.second.end());
  }
  std::unordered_map<std::string_view, std::size_t> ranks;
  for (const std::string& key : parsed.order) {
    // A safetensors shard lists tied tensors under one of their keys.
    if (options.salvage && !seen.contains(key)) whole.lost.push_back(key);
    if (!options.salvage && !seen.contains(key))
      throw CorruptError(
          fmt::format("it was saved with {}, which none of its shards has", in_quotes(key)));
    ranks.try_emplace(key, ranks.size());
  }
  std::ranges::stable_sort(merged.pairs, {}, [&](const auto& pair) {
    const auto rank = ranks.find(pair.first->template as<Text>()->utf8);
    return rank == ranks.end() ? ranks.size() : rank->second;
  });
  whole.graph.set_root(whole.graph.add(std::move(merged)));
  return whole;
}

std::vector<std::string> shards_in_index(const Source& index) {
  std::vector<std::string> names;
  for (const auto& [name, keys] : parse_index(index).keys_by_shard) names.push_back(name);
  return names;
}

std::optional<std::string> find_missing_shard(const std::vector<std::string>& files) {
  static const std::regex kNumbered(R"((.*\D)(\d{1,9})([-_]of[-_](\d{1,9})(\D.*)?))");
  const std::set<std::string_view> present(files.begin(), files.end());
  std::set<std::string> series;
  for (const std::string& file : files) {
    std::smatch parts;
    if (!std::regex_match(file, parts, kNumbered) || !series.insert(parts.format("$1/$3")).second)
      continue;
    const auto name_of = [&](int number) {
      const bool is_padded = parts.str(2).starts_with('0') || parts.str(4).starts_with('0');
      return fmt::format("{}{:0{}}{}", parts.str(1), number, is_padded ? parts.length(2) : 1,
                         parts.str(3));
    };
    // Some count from 0, and then the number after "of" is either their count or the last of them.
    const int end = std::stoi(parts[4]) + (present.contains(name_of(0)) ? 0 : 1);
    for (int number = 1; number < end; ++number) {
      if (!present.contains(name_of(number))) return name_of(number);
    }
  }
  return std::nullopt;
}

std::optional<std::string> find_named_model_file(const std::vector<std::string>& files) {
  // In the order in which transformers looks, and then as PEFT and diffusers do.
  for (const std::string_view name :
       {"model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin",
        "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"}) {
    for (const std::string_view suffix : {std::string_view(), kIndexSuffix}) {
      std::string file = fmt::format("{}{}", name, suffix);
      if (std::ranges::count(files, file) > 0) return file;
    }
  }
  return std::nullopt;
}

std::optional<std::string> find_model_file(const std::vector<std::string>& files) {
  if (std::optional<std::string> named = find_named_model_file(files)) return named;
  for (const std::string_view suffix : {kIndexSuffix, std::string_view(".safetensors")}) {
    std::set<std::string> names;
    for (const std::string& file : files) {
      if (file.ends_with(suffix)) names.insert(file);
    }
    if (const auto missing = find_missing_shard({names.begin(), names.end()})) {
      throw CorruptError(
          fmt::format("it has no index, and lacks the shard {}", in_quotes(*missing)),
          "The download or save that made it did not finish");
    }
    if (names.size() == 1) return *names.begin();
    if (names.empty()) continue;
    throw FormatError("it is a folder with several checkpoints, and no index that joins them",
                      "Name one of " + printable(fmt::format("{}", fmt::join(names, ", "))));
  }
  return std::nullopt;
}

}  // namespace tensorkeep
