#include "folders/sharded.hpp"

#include <algorithm>
#include <regex>
#include <set>
#include <unordered_map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/context.hpp"
#include "base/json.hpp"
#include "base/limits.hpp"
#include "base/text.hpp"
#include "formats/torch/loadable.hpp"
#include "value/compact.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kVersion = 1;

struct Index {
  std::map<std::string, std::vector<std::string>> keys_by_shard;
  std::vector<std::string> order;
};

void check_index_size(std::uint64_t size) {
  if (size <= limits::kHeaderBytes) return;
  throw FormatError(fmt::format("an index of shards that takes {} is past the limit of {}",
                                human_bytes(size), human_bytes(limits::kHeaderBytes)));
}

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
  if (index.contains(version) && index[version] == kVersion && index.contains(order)) {
    for (const json& key : index[order]) {
      if (key.is_string()) result.order.push_back(key);
    }
  }
  return result;
}

bool is_flat(const Dict* dict) {
  return dict && std::ranges::all_of(
                     dict->pairs, [](const auto& pair) { return pair.first->template is<Text>(); });
}

// Moves a shard's entries to `merged`, which belongs to `whole`.
void merge_shard(File shard, const std::vector<std::string>& promised, File& whole, Dict& merged,
                 std::set<std::string_view>& seen) {
  if (!is_flat(shard.graph.root()->as<Dict>())) throw FormatError("it is not a state dict");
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
  whole.metadata.merge(shard.metadata);
  std::ranges::move(shard.unused, std::back_inserter(whole.unused));
}

struct Shard {
  Pairs pairs{};
  std::uint64_t bytes = 0;
  std::vector<std::string> listed{};  ///< The keys that a stock reader finds in it.
};

// Tensors that share a storage stay together, since only one file can say that they do.
std::vector<Shard> split(const Dict& dict, Format format, std::uint64_t shard_bytes) {
  std::vector<Shard> shards(1);
  std::unordered_map<const Storage*, std::pair<std::size_t, const Tensor*>> homes;
  for (const auto& [key, value] : dict.pairs) {
    const auto* tensor = value->as<Tensor>();
    const auto home = tensor ? homes.find(tensor->storage.get()) : homes.end();
    const bool is_tied = home != homes.end() && is_same_view(*home->second.second, *tensor);
    const std::uint64_t bytes = tensor && !is_tied ? tensor->nbytes() : 0;
    if (home == homes.end() && shards.back().bytes > 0 &&
        shards.back().bytes + bytes > shard_bytes) {
      shards.emplace_back();
    }
    const std::size_t at = home == homes.end() ? shards.size() - 1 : home->second.first;
    if (tensor && tensor->storage) homes.try_emplace(tensor->storage.get(), at, tensor);
    shards[at].pairs.emplace_back(key, value);
    shards[at].bytes += bytes;
    if (!is_tied || format != Format::Safetensors)
      shards[at].listed.push_back(key->as<Text>()->utf8);
  }
  return shards;
}

// Names that no file has, so that the shards of an older checkpoint stay as they are.
std::vector<fs::path> fresh_names(const fs::path& path, std::size_t count) {
  for (int attempt = 1;; ++attempt) {
    std::vector<fs::path> names;
    for (std::size_t i = 1; i <= count; ++i) {
      const std::string again = attempt > 1 ? fmt::format("-v{}", attempt) : "";
      names.push_back(path.parent_path() / fmt::format("{}{}-{:05}-of-{:05}{}",
                                                       path.stem().string(), again, i, count,
                                                       path.extension().string()));
    }
    if (std::ranges::none_of(names, [](const fs::path& name) { return fs::exists(name); }))
      return names;
  }
}

/// Files that are removed on destruction.
struct Doomed {
  std::vector<fs::path> paths;

  ~Doomed() {
    std::error_code ignored;
    for (const fs::path& path : paths) fs::remove(path, ignored);
  }
};

// The shards of the checkpoint that `path` names now. An index may list any file, so only those
// that are named after it count.
std::vector<fs::path> old_shards(const fs::path& path, const fs::path& index) {
  std::vector<fs::path> shards;
  if (!fs::exists(index)) return shards;
  try {
    for (const std::string& name : shards_in_index(*open_source(index))) {
      if (name.starts_with(path.stem().string() + "-")) shards.push_back(path.parent_path() / name);
    }
  } catch (const Error&) {
    return {};
  }
  return shards;
}

}  // namespace

bool is_index_start(std::string_view head) {
  const std::size_t first = head.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  return first != std::string_view::npos && head[first] == '{' &&
         head.find('\0') == std::string_view::npos;
}

File read_sharded(const Source& index, const Directory& folder, bool verify) {
  const Index parsed = parse_index(index);
  if (parsed.keys_by_shard.empty()) throw CorruptError("it is an index that lists no weights");
  File whole{.has_checksums = true, .shards = parsed.keys_by_shard.size()};
  Dict merged;
  std::set<std::string_view> seen;
  for (const auto& shard : parsed.keys_by_shard) {
    with_context([&] { return "shard " + in_quotes(shard.first); },
                 [&] {
                   merge_shard(read_whole_file(folder.open(shard.first), verify), shard.second,
                               whole, merged, seen);
                 });
  }
  std::unordered_map<std::string_view, std::size_t> ranks;
  for (const std::string& key : parsed.order) ranks.try_emplace(key, ranks.size());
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

std::optional<std::string> find_model_file(const std::vector<std::string>& files) {
  // In the order in which transformers looks.
  for (const std::string_view name : {"model.safetensors", "pytorch_model.bin"}) {
    for (const std::string_view suffix : {std::string_view(), kIndexSuffix}) {
      std::string file = fmt::format("{}{}", name, suffix);
      if (std::ranges::count(files, file) > 0) return file;
    }
  }
  for (const std::string_view suffix : {kIndexSuffix, std::string_view(".safetensors")}) {
    std::set<std::string> names;
    for (const std::string& file : files) {
      if (file.ends_with(suffix)) names.insert(file);
    }
    if (const auto missing = find_missing_shard({names.begin(), names.end()})) {
      throw CorruptError(
          fmt::format("it has no index, and lacks the shard {}. The download or save that made it "
                      "did not finish",
                      in_quotes(*missing)));
    }
    if (names.size() == 1) return *names.begin();
    if (names.empty()) continue;
    throw FormatError(fmt::format("it is a folder with several checkpoints. Name one of {}",
                                  printable(fmt::format("{}", fmt::join(names, ", ")))));
  }
  return std::nullopt;
}

std::vector<fs::path> write_sharded(Graph& graph, const fs::path& path, Format format,
                                    std::uint64_t shard_bytes, const Metadata& metadata) {
  const Dict* dict = graph.root()->as<Dict>();
  const auto is_nested = [](const auto& pair) {
    return !pair.second->template is<Tensor>() && !storages_of(*pair.second).empty();
  };
  if (!is_flat(dict) || std::ranges::any_of(dict->pairs, is_nested)) {
    throw UnsavableError("only a state dict can be sharded. Add --weights");
  }
  compact(*graph.root());
  const std::vector<Shard> shards = split(*dict, format, shard_bytes);
  const fs::path index_path = fs::path(path).concat(kIndexSuffix);
  std::vector<fs::path> old = old_shards(path, index_path);
  if (shards.size() == 1) {
    write_file(*graph.root(), format, [&] { return open_sink(path); }, metadata);
    old.insert(old.begin(), index_path);
    const Doomed replaced{old};
    return {path};
  }

  std::vector<fs::path> names = fresh_names(path, shards.size());
  Doomed unfinished{names};
  json map = json::object();
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    Node* part =
        graph.add(Dict{shards[i].pairs, dict->ordered, i == 0 ? dict->attributes : nullptr});
    write_file(*part, format, [&] { return open_sink(names[i]); }, metadata);
    for (const std::string& key : shards[i].listed) map[key] = names[i].filename().string();
    total += shards[i].bytes;
  }
  json order = json::array();
  for (const auto& pair : dict->pairs) order.push_back(pair.first->as<Text>()->utf8);
  const json notes{{"total_size", total},
                   {"tensorkeep", {{"version", kVersion}, {"order", order}}}};
  const std::string index = dump_json(json{{"metadata", notes}, {"weight_map", map}}, 2) + "\n";
  as_unsavable([&] { check_index_size(index.size()); });
  // From here a failure may leave the index in place, so its shards must stay.
  unfinished.paths.clear();
  write_whole_file(index_path, index);

  // A single file would hide the index from any reader of the folder.
  old.push_back(path);
  std::erase_if(old, [&](const fs::path& name) { return std::ranges::count(names, name) > 0; });
  const Doomed replaced{old};
  names.push_back(index_path);
  return names;
}

}  // namespace tensorkeep
