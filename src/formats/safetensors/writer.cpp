#include <algorithm>
#include <numeric>
#include <unordered_map>

#include <fmt/format.h>

#include "base/json.hpp"
#include "base/scratch.hpp"
#include "formats/safetensors/header.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/torch/loadable.hpp"
#include "formats/torch/pickle.hpp"
#include "io/file_plan.hpp"
#include "value/compact.hpp"
#include "value/expansion.hpp"
#include "value/paths.hpp"
#include "value/views.hpp"

// Each tensor is an entry with its row-major values, as stock readers expect. The storage behind it
// is rebuilt from the entry of a view that covers it, and has an entry of bytes only if none does.
namespace tensorkeep {
namespace {

using safetensors::Header;

bool can_be_entry(const Tensor& tensor) {
  return tensor.layout == Layout::Strided &&
         safetensors::can_hold(tensor.dtype, tensor.shape.size());
}

bool covers_storage(const Tensor& tensor) {
  if (!can_be_entry(tensor) || tensor.offset != 0 || tensor.extent() != tensor.storage->size())
    return false;
  if (tensor.is_dense()) return true;
  Tensor distinct{.shape = tensor.shape, .strides = tensor.strides};
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    if (tensor.strides[dim] == 0) distinct.shape[dim] = 1;
  }
  return distinct.is_dense();
}

class Layouter {
 public:
  Layouter(Node& root, const Metadata& metadata) : header_{.metadata = metadata} {
    const std::vector<StorageUse> uses = compact(root);
    check_expansion(uses);
    name_tensors(root);
    taken_.emplace(safetensors::kMetadataKey);
    header_.entries.reserve(uses.size());
    std::vector<const Tensor*>
        as_stored;  // For each storage, the view that is its entry unchanged.
    Dict layouts;
    for (const StorageUse& use : uses) {
      const std::int64_t key = std::ssize(contents_);
      const Tensor* cover = add_storage(use);
      as_stored.push_back(cover && is_row_major(*cover) ? cover : nullptr);
      if (cover && !as_stored.back())
        layouts.pairs.emplace_back(scratch_.add(key), layout_of(*cover));
    }
    const auto is_whole = [&](std::size_t key, const Tensor& tensor) {
      return as_stored[key] && is_bare(tensor) && tensor.device == "cpu" &&
             is_same_view(tensor, *as_stored[key]);
    };
    const TorchPickle value = write_torch_pickle(root, uses, {.is_whole = is_whole});
    for (const StoragePtr& storage : std::span(value.storages).subspan(uses.size()))
      add_bytes("storage", storage);
    for (const Tensor* view : other_views_) add_values(*view);
    add_structure(write_torch_pickle(*scratch_.add(std::move(layouts)), {}).bytes() +
                  value.bytes());
    place_entries();
  }

  /// Writes the file with the header as it is now, and then gives the header the checksums of what
  /// was written. Returns whether it had them already.
  bool write(const std::string& header, Sink& sink) {
    FilePlan plan;
    plan.append(header);
    for (const std::size_t i : file_order_) plan.append_payload(contents_[i]);
    plan.write(sink);
    bool unchanged = true;
    for (std::size_t payload = 0; payload < file_order_.size(); ++payload) {
      std::optional<Checksums>& listed = header_.entries[file_order_[payload]].checksums;
      unchanged &= listed && listed->blocks == plan.checksums(payload).blocks;
      listed = plan.checksums(payload);
    }
    return unchanged;
  }

  std::string header() const { return safetensors::write_header(header_); }

 private:
  void name_tensors(Node& root) {
    for (NamedNode& named : named_tensors(root)) {
      const Tensor* tensor = named.node->as<Tensor>();
      if (named.node == &root) named.path = "tensor";
      for (const auto& [part, node] : tensor->parts) {
        if (node->is<Tensor>()) names_.try_emplace(node->as<Tensor>(), join_path(named.path, part));
      }
      names_.try_emplace(tensor, std::move(named.path));
    }
  }

  /// Returns the view whose entry stands for the storage, or null if that is an entry of bytes.
  const Tensor* add_storage(const StorageUse& use) {
    const Tensor& first = *use.tensors.front()->as<Tensor>();
    header_.has_arrays |= first.is_array();
    if (is_whole_buffer(use) && can_be_entry(first) && names_.contains(&first)) {
      add_values(first);
      return &first;
    }
    // Tied tensors are stored once, under their first name.
    constexpr std::size_t kViewsCompared = 16;
    std::vector<const Tensor*> views;
    for (const Node* node : use.tensors) {
      const Tensor* tensor = node->as<Tensor>();
      const auto same = [&](const Tensor* view) { return is_same_view(*view, *tensor); };
      const auto earlier = std::span(views).first(std::min(views.size(), kViewsCompared));
      if (names_.contains(tensor) && can_be_entry(*tensor) && std::ranges::none_of(earlier, same))
        views.push_back(tensor);
    }
    const auto found =
        std::ranges::find_if(views, [](const Tensor* view) { return covers_storage(*view); });
    const Tensor* cover = found == views.end() ? nullptr : *found;
    if (cover) {
      add_values(*cover);
      views.erase(found);
    } else {
      const auto name = names_.find(&first);
      add_bytes(join_path(name == names_.end() ? "" : name->second, "storage"), use.storage);
    }
    other_views_.insert(other_views_.end(), views.begin(), views.end());
    return cover;
  }

  Node* layout_of(const Tensor& tensor) {
    Tuple strides;
    for (const std::int64_t stride : tensor.strides) strides.items.push_back(scratch_.add(stride));
    return scratch_.add(Tuple{{scratch_.add(std::move(strides)), scratch_.add(tensor.conjugated),
                               scratch_.add(tensor.negated)}});
  }

  void add_structure(std::string pickles) {
    constexpr std::size_t kLargestInHeader = std::size_t{16} << 20;
    if (pickles.size() > kLargestInHeader) {
      add_bytes(std::string(safetensors::kStructureEntry), own(std::exchange(pickles, {})));
    }
    header_.structure = std::move(pickles);
  }

  void add_values(const Tensor& tensor) {
    add(std::move(names_.at(&tensor)), tensor.dtype, tensor.shape, row_major(tensor));
  }

  void add_bytes(const std::string& name, const StoragePtr& storage) {
    add(name, DType::UInt8, {static_cast<std::int64_t>(storage->size())}, storage);
  }

  void add(std::string name, DType dtype, Shape shape, StoragePtr content) {
    // JSON cannot spell every name, and two that it cannot may come out the same.
    if (std::ranges::any_of(name, [](char byte) { return (byte & 0x80) != 0; })) {
      name = nlohmann::json::parse(json_string(name));
    }
    const std::size_t length = name.size();
    while (!taken_.insert(name).second)
      name = fmt::format("{}#{}", name.substr(0, length), ++renamed_);
    Checksums checksums;
    checksums.blocks.resize(checksums.block_count(content->size()));
    header_.entries.push_back(
        {std::move(name), dtype, std::move(shape), 0, content->size(), std::move(checksums)});
    contents_.push_back(std::move(content));
  }

  // The format allows no padding, so the widest elements go first to keep all of them aligned.
  void place_entries() {
    file_order_.resize(contents_.size());
    std::iota(file_order_.begin(), file_order_.end(), 0);
    std::ranges::stable_sort(file_order_, std::greater(),
                             [&](std::size_t i) { return info(header_.entries[i].dtype).size; });
    std::uint64_t end = 0;
    for (const std::size_t i : file_order_) {
      header_.entries[i].begin = end;
      end += header_.entries[i].size;
    }
  }

  Header header_;
  std::vector<StoragePtr> contents_;  ///< In step with the header's entries.
  std::vector<std::size_t> file_order_;
  std::vector<const Tensor*> other_views_;
  ScratchMap<const Tensor*, std::string> names_;
  ScratchSet<std::string> taken_;
  int renamed_ = 1;
  Graph scratch_;
};

class DiscardingSink final : public Sink {
 public:
  bool can_seek() const override { return true; }
  void write(std::uint64_t /*offset*/, std::span<const std::byte> /*bytes*/) override {}
  void commit() override {}
};

}  // namespace

void write_safetensors(Node& root, const Metadata& metadata, const SinkOpener& open) {
  Layouter file = as_unsavable([&] { return Layouter(root, metadata); });
  const std::string blank_header = file.header();
  const std::unique_ptr<Sink> sink = open();
  // The checksums come before the data, so they are either filled in afterwards or found first.
  if (sink->can_seek()) {
    file.write(blank_header, *sink);
    const std::string header = file.header();
    sink->write(0, std::as_bytes(std::span(header)));
  } else {
    DiscardingSink nowhere;
    file.write(blank_header, nowhere);
    if (!file.write(file.header(), *sink)) {
      throw UnsavableError("a tensor changed while it was being saved, so the stream is not valid");
    }
  }
  sink->commit();
}

}  // namespace tensorkeep
