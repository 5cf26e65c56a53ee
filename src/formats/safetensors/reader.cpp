#include <algorithm>

#include <fmt/format.h>

#include "base/limits.hpp"
#include "base/scratch.hpp"
#include "formats/pickle/reader.hpp"
#include "formats/safetensors/header.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/torch/pickle.hpp"
#include "io/source_storage.hpp"
#include "tensorkeep/text.hpp"
#include "value/views.hpp"

namespace tensorkeep {
namespace {

using safetensors::Entry;

[[noreturn]] void malformed_structure() {
  throw CorruptError("the structure in its header does not fit its tensors");
}

/// Returns how many bytes the data takes.
std::uint64_t check_layout(const std::vector<Entry>& entries) {
  std::vector<const Entry*> in_order;
  ScratchSet<std::string_view> names;
  names.reserve(entries.size());
  for (const Entry& entry : entries) {
    if (!names.insert(entry.name).second)
      throw CorruptError("it lists " + in_quotes(entry.name) + " twice");
    if (entry.size > 0) in_order.push_back(&entry);
  }
  std::ranges::sort(in_order, {}, &Entry::begin);
  std::uint64_t end = 0;
  for (const Entry* entry : in_order) {
    if (entry->begin < end) throw CorruptError(in_quotes(entry->name) + " overlaps another tensor");
    end = entry->begin + entry->size;
  }
  return end;
}

Tensor tensor_of(Entry& entry, const SourcePtr& source, std::uint64_t start, Graph& graph) {
  StoragePtr storage = std::make_shared<SourceStorage>(
      source, [at = start + entry.begin] { return at; }, entry.size, entry.checksums);
  if (!entry.unknown_dtype.empty())
    return tensor_of_unknown_dtype(graph, entry.unknown_dtype, entry.shape, std::move(storage));
  Shape strides = contiguous_strides(entry.shape);
  return {.dtype = entry.dtype,
          .shape = std::move(entry.shape),
          .strides = std::move(strides),
          .storage = std::move(storage)};
}

// (strides, conjugated, negated): how the values of `entry` lay in the storage that was saved.
StoragePtr as_saved(Tensor entry, const Node& layout) {
  const Items* fields = sequence_of(layout);
  const Items* strides = fields && fields->size() == 3 ? sequence_of(*(*fields)[0]) : nullptr;
  if (!strides || strides->size() != entry.shape.size() || !(*fields)[1]->is<bool>() ||
      !(*fields)[2]->is<bool>()) {
    malformed_structure();
  }
  Tensor saved{.dtype = entry.dtype};
  for (std::size_t dim = 0; dim < strides->size(); ++dim) {
    if (!(*strides)[dim]->is<std::int64_t>()) malformed_structure();
    saved.strides.push_back(*(*strides)[dim]->as<std::int64_t>());
    if (saved.strides.back() == 0) entry.shape[dim] = std::min<std::int64_t>(entry.shape[dim], 1);
  }
  saved.shape = entry.shape;
  check_bounds(saved);
  if (!saved.is_dense()) malformed_structure();
  entry.conjugated = *(*fields)[1]->as<bool>();
  entry.negated = *(*fields)[2]->as<bool>();
  return values_of(entry, saved.strides);
}

// Two pickles: the layouts of the storages that are not their entries as they stand, and the value.
// Storage n is entry n.
Node* rebuild(std::string structure, const std::vector<Tensor>& entries, std::vector<bool>& used,
              Graph& graph) {
  const SourcePtr pickles = storage_source(own(std::move(structure)));
  Cursor input(*pickles);
  std::vector<StoragePtr> storages;
  for (const Tensor& entry : entries) storages.push_back(entry.storage);
  const auto index = [&](const std::int64_t* number) {
    if (!number || std::cmp_greater_equal(*number, entries.size()) || *number < 0)
      malformed_structure();
    used[*number] = true;
    return static_cast<std::size_t>(*number);
  };

  Graph layouts;
  const auto* by_key = read_pickle(input, layouts)->as<Dict>();
  if (!by_key) malformed_structure();
  for (const auto& [key, layout] : by_key->pairs) {
    const std::size_t at = index(key->as<std::int64_t>());
    storages[at] = as_saved(entries[at], *layout);
  }
  const auto open_storage = [&](const std::string& key, std::uint64_t size, auto /*count*/) {
    const std::int64_t number = std::strtoll(key.c_str(), nullptr, 10);
    const StoragePtr& storage = storages[index(&number)];
    if (storage->size() < size || key != std::to_string(number)) malformed_structure();
    return storage;
  };
  const auto whole_tensor = [&](std::int64_t number) { return entries[index(&number)]; };
  return read_torch_pickle(input, graph,
                           {.open_storage = open_storage, .whole_tensor = whole_tensor});
}

}  // namespace

File read_safetensors(const SourcePtr& source, const ReadOptions& options) {
  const std::uint64_t start = 8 + get<std::uint64_t>(source->read_string(0, 8), 0);
  source->require(0, start);
  if (start > limits::kHeaderBytes) {
    throw FormatError(fmt::format("its header takes {}, which is past the limit of {}",
                                  human_bytes(start), human_bytes(limits::kHeaderBytes)));
  }
  safetensors::Header header =
      safetensors::parse_header(source->read_string(0, start), options.verify);
  const std::uint64_t data_size = check_layout(header.entries);
  if (!options.salvage || data_size > INT64_MAX / 2) require_data(*source, start, data_size);

  // The order in which the stock reader gives them.
  if (!header.structure) std::ranges::stable_sort(header.entries, {}, &Entry::begin);
  File file{.format = Format::Safetensors,
            .has_checksums = header.structure.has_value(),
            .size = std::min(start + data_size, source->size()),
            .metadata = std::move(header.metadata)};
  std::vector<Tensor> tensors;
  tensors.reserve(header.entries.size());
  for (Entry& entry : header.entries) {
    if (header.structure && !entry.unknown_dtype.empty()) malformed_structure();
    tensors.push_back(tensor_of(entry, source, start, file.graph));
    check_bounds(tensors.back());
  }

  std::uint64_t unclaimed = data_size;
  for (const Entry& entry : header.entries) unclaimed -= entry.size;
  if (unclaimed > 0) file.unused.push_back(stray_bytes(unclaimed, "between its tensors"));
  if (!header.structure) {
    Dict dict;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      Node* key = file.graph.text(header.entries[i].name);
      dict.pairs.emplace_back(key, file.graph.add(std::move(tensors[i])));
    }
    file.graph.set_root(file.graph.add(std::move(dict)));
    return file;
  }
  if (header.structure->empty() && !tensors.empty()) {
    header.structure = read_verified(tensors.back().storage);
    tensors.pop_back();
  }
  std::vector<bool> used(tensors.size());
  file.graph.set_root(rebuild(std::move(*header.structure), tensors, used, file.graph));
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!used[i]) file.unused.push_back({header.entries[i].name, tensors[i].storage});
  }
  return file;
}

}  // namespace tensorkeep
