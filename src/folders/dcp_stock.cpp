#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/limits.hpp"
#include "folders/dcp_catalog.hpp"
#include "formats/pickle/reader.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/text.hpp"
#include "value/budget.hpp"

// The dataclasses of torch.distributed.checkpoint.metadata, as pickle leaves them.

namespace tensorkeep::dcp {
namespace {

[[noreturn]] void foreign() {
  throw FormatError(
      "it is damaged, or is not what torch.distributed.checkpoint's file writer writes");
}

template <class T>
const T& expect(const Node* node) {
  const T* content = node ? node->as<T>() : nullptr;
  if (!content) foreign();
  return *content;
}

const Node* field(const Node* instance, std::string_view name) {
  const Dict& fields = expect<Dict>(expect<Object>(instance).state);
  constexpr std::size_t kMostFields = 64;
  if (fields.pairs.size() > kMostFields) foreign();
  const Node* value = fields.find(name);
  return value && !value->is<None>() ? value : nullptr;
}

const Items& members(const Node* node) {
  const Items* items = node ? sequence_of(*node) : nullptr;
  if (!items) foreign();
  return *items;
}

std::string_view name(const Node* node) {
  const std::string& text = expect<Text>(node).utf8;
  if (text.size() > limits::kNameBytes) foreign();
  return text;
}

std::int64_t natural(const Node* node) {
  if (expect<std::int64_t>(node) < 0) foreign();
  return expect<std::int64_t>(node);
}

/// A torch.Size, or a tuple or list in its place.
Shape sizes(const Node* node) {
  if (node && node->is<Object>() && node->as<Object>()->arguments().size() == 1) {
    node = node->as<Object>()->arguments()[0];
  }
  if (members(node).size() > limits::kRank) foreign();
  Shape shape;
  for (const Node* size : members(node)) shape.push_back(natural(size));
  return shape;
}

DType dtype_in(const Node* properties) {
  const Items& state = members(expect<Object>(properties).state);
  const std::string& spelled = expect<Name>(state.empty() ? nullptr : state[0]).qualname;
  const std::optional<DType> dtype = dtype_named(spelled);
  if (!dtype) throw FormatError("it has the unknown dtype " + in_quotes(spelled));
  return *dtype;
}

class StockParser {
 public:
  explicit StockParser(std::uint64_t file_bytes) : budget_(file_bytes) {}

  Catalog parse(const Node* root) {
    for (const auto& [index, place] : expect<Dict>(field(root, "storage_data")).pairs) {
      const Node* offsets = field(index, "offset");
      places_[{name(field(index, "fqn")), offsets ? sizes(offsets) : Shape()}] = place;
    }
    for (const auto& [key, value] : expect<Dict>(field(root, "state_dict_metadata")).pairs) {
      add_item(name(key), value);
    }
    if (const Node* paths = field(root, "planner_data"); paths && paths->is<Dict>()) {
      add_paths(*paths->as<Dict>());
    }
    check_ranges();
    return std::move(catalog_);
  }

 private:
  void add_item(std::string_view key, const Node* value) {
    budget_.spend_on_path(key);
    Item& item = catalog_.items.emplace_back(Item{std::string(key)});
    if (expect<Name>(expect<Object>(value).callee).qualname == "BytesStorageMetadata") {
      item.chunks.push_back(take_chunk(key, {}, {}));
      return;
    }
    item.dtype = dtype_in(field(value, "properties"));
    item.shape = sizes(field(value, "size"));
    for (const Node* chunk : members(field(value, "chunks"))) {
      item.chunks.push_back(
          take_chunk(key, sizes(field(chunk, "offsets")), sizes(field(chunk, "sizes"))));
    }
  }

  // Each place serves once, so that shared values cannot multiply the chunks.
  Chunk take_chunk(std::string_view key, Shape offsets, Shape lengths) {
    const auto entry = places_.extract({key, offsets});
    if (!entry)
      throw CorruptError(fmt::format("it does not say where all of {} is", in_quotes(key)));
    const Node* place = entry.mapped();
    if (const Node* transforms = field(place, "transform_descriptors");
        transforms && !members(transforms).empty()) {
      throw FormatError(
          "its shards went through a stream extension, such as compression, which is not "
          "supported");
    }
    const auto [file, is_new] =
        files_.try_emplace(name(field(place, "relative_path")), files_.size());
    if (is_new) catalog_.files.emplace_back(file->first);
    return {file->second, std::move(offsets), std::move(lengths),
            static_cast<std::uint64_t>(natural(field(place, "offset"))),
            static_cast<std::uint64_t>(natural(field(place, "length")))};
  }

  // The default planner's paths are also in the state dict's order, which the items have lost.
  void add_paths(const Dict& paths) {
    std::map<std::string_view, std::size_t> ranks;
    for (std::size_t i = 0; i < paths.pairs.size(); ++i) {
      if (paths.pairs[i].first->is<Text>() && paths.pairs[i].second->is<Tuple>())
        ranks[name(paths.pairs[i].first)] = i;
    }
    const auto rank_of = [&](const Item& item) {
      const auto found = ranks.find(item.key);
      return found == ranks.end() ? paths.pairs.size() : found->second;
    };
    std::ranges::stable_sort(catalog_.items, {}, rank_of);
    for (Item& item : catalog_.items) {
      if (rank_of(item) == paths.pairs.size()) break;
      for (const Node* step : members(paths.pairs[rank_of(item)].second)) {
        item.path.push_back(step->is<Text>() ? PathStep(std::string(name(step))) : natural(step));
        budget_.spend_on_path(step->is<Text>() ? name(step) : "");
      }
    }
  }

  // Ranges that overlap could make a small file claim any amount of memory.
  void check_ranges() const {
    std::vector<const Chunk*> chunks;
    for (const Item& item : catalog_.items) {
      for (const Chunk& chunk : item.chunks) chunks.push_back(&chunk);
    }
    std::ranges::sort(chunks, {}, [](const Chunk* chunk) {
      return std::tuple(chunk->file, chunk->begin, chunk->length);
    });
    const auto overlap = [](const Chunk* a, const Chunk* b) {
      return a->file == b->file && a->begin + a->length > b->begin;
    };
    if (std::ranges::adjacent_find(chunks, overlap) != chunks.end()) {
      throw CorruptError("it puts two chunks in the same bytes of a shard");
    }
  }

  Catalog catalog_{.is_stock = true};
  std::map<std::pair<std::string_view, Shape>, const Node*> places_;
  std::map<std::string_view, std::size_t> files_;
  Budget budget_;
};

}  // namespace

Catalog parse_stock_catalog(const Source& source) {
  Graph graph;
  Cursor input(source);
  return StockParser(source.size()).parse(read_pickle(input, graph));
}

}  // namespace tensorkeep::dcp
