#include <algorithm>
#include <set>
#include <unordered_map>

#include <fmt/format.h>

#include "base/json.hpp"
#include "folders/sharded.hpp"
#include "formats/torch/loadable.hpp"
#include "value/compact.hpp"

namespace tensorkeep {
namespace {

using nlohmann::json;
using Names = std::vector<std::string>;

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

std::string index_of(const Dict& dict, const std::vector<Shard>& shards, const Names& names) {
  json map = json::object();
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    for (const std::string& key : shards[i].listed) map[key] = names[i];
    total += shards[i].bytes;
  }
  json order = json::array();
  for (const auto& pair : dict.pairs) order.push_back(pair.first->as<Text>()->utf8);
  const json notes{{"total_size", total},
                   {"tensorkeep", {{"version", kIndexVersion}, {"order", order}}}};
  return dump_json(json{{"metadata", notes}, {"weight_map", map}}, 2) + "\n";
}

class ShardWriter {
 public:
  ShardWriter(const Directory& folder, const std::string& name, Format format,
              const Metadata& metadata)
      : folder_(folder), name_(name), format_(format), metadata_(metadata) {
    for (std::string& listed : folder.list()) present_.insert(std::move(listed));
  }

  Names write_one(Node& root) const {
    Names old = old_shards();
    write(root, name_);
    old.insert(old.begin(), index_name());
    remove_quietly(old);
    return {name_};
  }

  Names write_several(Graph& graph, const std::vector<Shard>& shards) const {
    const Dict& dict = *graph.root()->as<Dict>();
    Names old = old_shards();
    Names names = fresh_names(shards.size());
    const std::string index = index_of(dict, shards, names);
    as_unsavable([&] { check_index_size(index.size()); });
    try {
      for (std::size_t i = 0; i < shards.size(); ++i) {
        write(*graph.add(Dict{shards[i].pairs, dict.ordered, i == 0 ? dict.attributes : nullptr}),
              names[i]);
      }
    } catch (...) {
      remove_quietly(names);
      throw;
    }
    // From here a failure may leave the index in place, so its shards must stay.
    write_whole(*folder_.create(index_name(), Directory::Creation::Replace), index);

    // A single file would hide the index from any reader of the folder.
    if (present_.contains(name_)) folder_.remove(name_);
    std::erase_if(old,
                  [&](const std::string& name) { return std::ranges::count(names, name) > 0; });
    remove_quietly(old);
    names.push_back(index_name());
    return names;
  }

 private:
  std::string index_name() const { return name_ + std::string(kIndexSuffix); }
  std::string stem() const { return std::filesystem::path(name_).stem(); }

  void write(Node& root, const std::string& name) const {
    write_file(
        root, format_, [&] { return folder_.create(name, Directory::Creation::Replace); },
        metadata_);
  }

  // Names that no file has, so that the shards of an older checkpoint stay as they are.
  Names fresh_names(std::size_t count) const {
    const std::string suffix = name_.substr(stem().size());
    for (int attempt = 1;; ++attempt) {
      const std::string start = attempt > 1 ? fmt::format("{}-v{}", stem(), attempt) : stem();
      Names names;
      for (std::size_t i = 1; i <= count; ++i)
        names.push_back(fmt::format("{}-{:05}-of-{:05}{}", start, i, count, suffix));
      if (std::ranges::none_of(names,
                               [&](const std::string& name) { return present_.contains(name); }))
        return names;
    }
  }

  // An index may list any file, so only those that are named after it count.
  Names old_shards() const {
    if (!present_.contains(index_name())) return {};
    try {
      Names shards = shards_in_index(*folder_.open(index_name()));
      std::erase_if(shards,
                    [&](const std::string& name) { return !name.starts_with(stem() + "-"); });
      return shards;
    } catch (const Error&) {
      return {};
    }
  }

  // What is left over takes room, but no reader looks at it.
  void remove_quietly(const Names& names) const {
    for (const std::string& name : names) {
      try {
        folder_.remove(name);
      } catch (const std::filesystem::filesystem_error&) {
        continue;
      }
    }
  }

  const Directory& folder_;
  const std::string& name_;
  Format format_;
  const Metadata& metadata_;
  std::set<std::string> present_;
};

}  // namespace

void write_unsharded(Node& root, const Directory& folder, const std::string& name, Format format,
                     const Metadata& metadata) {
  ShardWriter(folder, name, format, metadata).write_one(root);
}

std::vector<std::string> write_sharded(Graph& graph, const Directory& folder,
                                       const std::string& name, Format format,
                                       std::uint64_t shard_bytes, const Metadata& metadata) {
  const Dict* dict = graph.root()->as<Dict>();
  const auto is_nested = [](const auto& pair) {
    return !pair.second->template is<Tensor>() && !storages_of(*pair.second).empty();
  };
  if (!has_text_keys(dict) || std::ranges::any_of(dict->pairs, is_nested)) {
    throw UnsavableError("only a state dict can be sharded", Remedy::Action::TakeWeights);
  }
  compact(*graph.root());
  const std::vector<Shard> shards = split(*dict, format, shard_bytes);
  const ShardWriter writer(folder, name, format, metadata);
  return shards.size() == 1 ? writer.write_one(*graph.root()) : writer.write_several(graph, shards);
}

}  // namespace tensorkeep
