#include "inspect/digest.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <unordered_map>

#include <fmt/format.h>

#include "base/depth_guard.hpp"
#include "base/little_endian.hpp"
#include "base/xxh3.hpp"
#include "io/mover.hpp"
#include "io/parallel.hpp"
#include "model/checkpoint.hpp"
#include "value/expansion.hpp"
#include "value/order.hpp"
#include "value/paths.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

using Hash = std::array<std::uint64_t, 2>;

// Digests are stored as cache keys, so this is part of their definition.
static_assert(kChunkBytes == std::size_t{4} << 20);

Hash hash_bytes(std::span<const std::byte> bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.high64, hash.low64};
}

/// An unambiguous spelling of one node, in which its children stand as their hashes.
class Record {
 public:
  explicit Record(std::string_view kind) { text(kind); }

  Record& number(std::uint64_t value) {
    put(bytes_, value);
    return *this;
  }
  Record& text(std::string_view value) {
    number(value.size());
    bytes_ += value;
    return *this;
  }
  Record& child(const Hash& hash) { return number(hash[0]).number(hash[1]); }
  Hash hash() const { return hash_bytes(std::as_bytes(std::span(bytes_))); }

 private:
  std::string bytes_;
};

class Digester {
 public:
  Hash run(Node& root) {
    hash_tensor_data(root);
    return hash(&root);
  }

  Hash run_on_leaf(const Node& leaf) { return hash(&leaf); }

 private:
  void hash_tensor_data(Node& root) {
    Items tensors;
    std::vector<Transfer> transfers;
    for (Node* node : reachable({&root})) {
      const auto* tensor = node->as<Tensor>();
      if (!tensor || !tensor->storage) continue;
      const StoragePtr values = row_major(*tensor);
      std::vector<Hash>& chunks = chunk_hashes_[tensor];
      chunks.resize((values->size() + kChunkBytes - 1) / kChunkBytes);
      tensors.push_back(node);
      transfers.push_back({.from = values, .consumer = [&chunks](std::uint64_t offset, auto bytes) {
                             chunks[offset / kChunkBytes] = hash_bytes(bytes);
                           }});
    }
    run_transfers(transfers, [&](std::size_t i) { return describe_place(root, *tensors[i]); });
  }

  Hash hash(const Node* node) {
    if (!node) return {};
    if (const auto known = hashes_.find(node); known != hashes_.end()) return known->second;
    const DepthGuard guard(depth_);
    // What a cycle back to this node gives.
    hashes_[node] = Record("cycle").number(depth_).hash();
    const Hash result = node->visit([&](const auto& content) { return record(content).hash(); });
    return hashes_[node] = result;
  }

  static Record record(None /*value*/) { return Record("none"); }
  static Record record(bool value) { return Record("bool").number(value ? 1 : 0); }
  static Record record(std::int64_t value) { return Record("int").number(value); }
  static Record record(const BigInt& value) { return Record("big").text(value.bytes); }
  static Record record(const Text& value) { return Record("text").text(value.utf8); }
  static Record record(const Name& value) { return Record("name").text(value.dotted()); }
  static Record record(double value) {
    return Record("float").number(std::bit_cast<std::uint64_t>(value));
  }
  static Record record(const Bytes& value) {
    return Record(value.is_mutable ? "bytearray" : "bytes")
        .child(hash_bytes(std::as_bytes(std::span(value.data))));
  }

  Record record(const List& value) { return with_items(Record("list"), value.items); }
  Record record(const Tuple& value) { return with_items(Record("tuple"), value.items); }

  Record record(const Set& value) {
    std::vector<Hash> members;
    for (const Node* member : sorted_by_content(value.items)) members.push_back(hash(member));
    std::ranges::sort(members);
    Record result(value.frozen ? "frozenset" : "set");
    for (const Hash& member : members) result.child(member);
    return result;
  }

  Record record(const Dict& value) {
    Record result("dict");
    for (const auto& [key, member] : value.pairs) {
      const bool is_checkpoint = is_text(*key, kCheckpointKey) && member->is<Dict>();
      result.child(hash(key)).child(is_checkpoint ? hash_without(*member, kRandomStatesKey)
                                                  : hash(member));
    }
    return result.child(value.attributes ? hash_without(*value.attributes, "_metadata") : Hash{});
  }

  Record record(const Object& value) {
    Record result(value.construction == Construction::Call ? "call" : "new");
    for (const Node* part :
         {value.callee, value.args, value.kwargs, value.state, value.state_setter}) {
      result.child(hash(part));
    }
    for (const auto& [key, member] : value.pairs) result.child(hash(key)).child(hash(member));
    return with_items(std::move(result), value.items).number(value.pairs.size());
  }

  Record record(const Tensor& value) {
    Record result(value.is_array() ? "array" : "tensor");
    result.text(name_of(value.layout)).text(info(value.dtype).name).number(value.shape.size());
    for (const std::int64_t size : value.shape) result.number(size);
    result.number(value.requires_grad ? 1 : 0).number(value.is_parameter ? 1 : 0);
    // A jagged tensor's attributes repeat its parts, and it caches what has been asked of it.
    result.child(hash(value.type))
        .child(hash(value.layout == Layout::Jagged ? nullptr : value.attributes));
    for (const auto& [name, part] : value.parts) {
      if (name != "_metadata_cache") result.text(name).child(hash(part));
    }
    for (const Hash& chunk : chunk_hashes_[&value]) result.child(chunk);
    return result;
  }

  Record with_items(Record result, const Items& items) {
    for (const Node* item : items) result.child(hash(item));
    return result;
  }

  // Zero if nothing else is in the dict.
  Hash hash_without(const Node& dict, std::string_view omitted) {
    const std::pair key(&dict, omitted);
    if (const auto known = partial_hashes_.find(key); known != partial_hashes_.end())
      return known->second;
    const DepthGuard guard(depth_);
    Dict rest{dict.as<Dict>()->pairs};
    std::erase_if(rest.pairs, [&](const auto& pair) { return is_text(*pair.first, omitted); });
    const Hash result = rest.pairs.empty() ? Hash{} : record(rest).hash();
    return partial_hashes_[key] = result;
  }

  static bool is_text(const Node& node, std::string_view text) {
    return node.is<Text>() && node.as<Text>()->utf8 == text;
  }

  std::unordered_map<const Tensor*, std::vector<Hash>> chunk_hashes_;
  std::unordered_map<const Node*, Hash> hashes_;
  std::map<std::pair<const Node*, std::string_view>, Hash> partial_hashes_;
  int depth_ = 0;
};

std::string spell(const Hash& hash) { return fmt::format("{:016x}{:016x}", hash[0], hash[1]); }

}  // namespace

std::string digest(Node& root) {
  check_expansion(root);
  return spell(Digester().run(root));
}

std::vector<std::string> digests_of_leaves(const Items& leaves) {
  Digester digester;
  std::vector<std::string> digests;
  for (const Node* leaf : leaves) digests.push_back(spell(digester.run_on_leaf(*leaf)));
  return digests;
}

}  // namespace tensorkeep
