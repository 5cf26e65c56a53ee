#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "folders/dcp.hpp"
#include "formats/zip/layout.hpp"
#include "io/parallel.hpp"
#include "tensorkeep/context.hpp"
#include "tensorkeep/text.hpp"
#include "value/expansion.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep::dcp {
namespace {

/// A chunk in bytes: its last dimension counts them, where the others count steps.
struct Box {
  Shape offsets;
  Shape sizes;
  StoragePtr bytes;  ///< Row-major.
};

/// A row-major tensor over the boxes that tile it. Whatever a range of it takes from one box is a
/// range of that box too, so each is read once for each request.
class MergedStorage final : public Storage {
 public:
  MergedStorage(Shape shape, std::vector<Box> boxes)
      : shape_(std::move(shape)), strides_(contiguous_strides(shape_)), boxes_(std::move(boxes)) {
    for (const Box& box : boxes_) access_ = combine(access_, box.bytes->access());
  }

  std::uint64_t size() const override { return shape_.front() * strides_.front(); }
  Access access() const override { return access_; }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    std::vector<std::byte> window;
    for (const Box& box : boxes_) {
      const std::uint64_t begin = bytes_before(box, offset);
      const std::uint64_t count = bytes_before(box, offset + out.size()) - begin;
      if (count == 0) continue;
      const std::uint64_t first = position_of(box, begin);
      if (position_of(box, begin + count - 1) - first == count - 1) {
        box.bytes->read(begin, out.subspan(first - offset, count));
        continue;
      }
      window.resize(count);
      box.bytes->read(begin, window);
      const std::uint64_t row = box.sizes.back();
      for (std::uint64_t done = 0; done < count;) {
        const std::uint64_t run = std::min(row - (begin + done) % row, count - done);
        std::memcpy(&out[position_of(box, begin + done) - offset], &window[done], run);
        done += run;
      }
    }
  }

  void verify_range(std::uint64_t offset, std::uint64_t count) const override {
    for (const Box& box : boxes_) {
      const std::uint64_t begin = bytes_before(box, offset);
      const std::uint64_t end = bytes_before(box, offset + count);
      if (end > begin) box.bytes->verify_range(begin, end - begin);
    }
  }

 private:
  /// How many of the box's bytes come before `position` in the whole.
  std::uint64_t bytes_before(const Box& box, std::uint64_t position) const {
    std::uint64_t count = 0;
    std::uint64_t step = box.bytes->size();
    for (std::size_t dim = 0; dim < shape_.size(); ++dim) {
      const std::int64_t index =
          static_cast<std::int64_t>(position) / strides_[dim] - box.offsets[dim];
      position %= strides_[dim];
      step /= box.sizes[dim];
      count += std::clamp<std::int64_t>(index, 0, box.sizes[dim]) * step;
      if (index < 0 || index >= box.sizes[dim]) break;
    }
    return count;
  }

  /// Where one of the box's bytes is in the whole.
  std::uint64_t position_of(const Box& box, std::uint64_t byte) const {
    std::uint64_t position = 0;
    for (std::size_t dim = shape_.size(); dim-- > 0;) {
      position += (box.offsets[dim] + byte % box.sizes[dim]) * strides_[dim];
      byte /= box.sizes[dim];
    }
    return position;
  }

  Shape shape_;
  Shape strides_;
  std::vector<Box> boxes_;
  Access access_ = Access::Parallel;
};

Node* merge_tensor(Graph& graph, const Item& item, DType dtype, std::span<Node* const> chunks) {
  if (chunks.size() == 1) return chunks.front();
  if (!chunks.empty()) dtype = chunks.front()->as<Tensor>()->dtype;
  check_bounds({.dtype = dtype, .shape = item.shape, .strides = Shape(item.shape.size())});
  const auto in_bytes = [&](Shape shape) {
    shape.back() *= info(dtype).size;
    return shape;
  };
  std::vector<Box> boxes;
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    const Tensor& part = *chunks[i]->as<Tensor>();
    if (part.dtype != dtype) throw CorruptError("its chunks have different dtypes");
    if (!is_plain(part)) {
      throw FormatError(
          "its chunks are quantized or of a tensor subclass, which only torch can join",
          "Load it with tensorkeep.dcp.load");
    }
    boxes.push_back({in_bytes(item.chunks[i].offsets), in_bytes(part.shape), row_major(part)});
  }
  return graph.add(Tensor{.dtype = dtype,
                          .shape = item.shape,
                          .strides = contiguous_strides(item.shape),
                          .storage = boxes.empty() ? own({})
                                                   : std::make_shared<MergedStorage>(
                                                         in_bytes(item.shape), std::move(boxes))});
}

// The default planner saves a value with torch.save, but another may write any bytes. Either end of
// a zip identifies it, so that damage to one is reported.
Node* parse_value(File& whole, Node& saved, bool verify) {
  std::string& bytes = saved.as<Bytes>()->data;
  const bool is_zip = bytes.size() >= zip::kEndBytes &&
                      (bytes.starts_with(zip::kLocalSignature) ||
                       bytes.compare(bytes.size() - zip::kEndBytes, zip::kEndSignature.size(),
                                     zip::kEndSignature) == 0);
  if (!is_zip) return &saved;
  File value = read_whole_file(storage_source(own(std::move(bytes))), {.verify = verify});
  std::ranges::move(value.unused, std::back_inserter(whole.unused));
  return Copier(whole.graph).copy(value.root());
}

/// Undoes DCP's flattening.
class Nester {
 public:
  explicit Nester(Graph& graph) : graph_(graph), root_(graph.add(Dict{})) {}

  Node* root() const { return root_; }

  void put(const std::vector<PathStep>& path, Node* value) {
    Node* parent = root_;
    for (std::size_t i = 0; i + 1 < path.size(); ++i) {
      Node*& child = containers_[{parent, path[i]}];
      if (!child) {
        child = std::holds_alternative<std::string>(path[i + 1]) ? graph_.add(Dict{})
                                                                 : graph_.add(List{});
        attach(*parent, path[i], child);
      }
      parent = child;
    }
    attach(*parent, path.back(), value);
  }

 private:
  void attach(Node& parent, const PathStep& step, Node* child) {
    const auto* key = std::get_if<std::string>(&step);
    if (!taken_.emplace(&parent, step).second || parent.is<Dict>() != (key != nullptr)) {
      throw CorruptError("another value has its place in the state dict");
    }
    if (key) {
      parent.as<Dict>()->pairs.emplace_back(graph_.text(*key), child);
      return;
    }
    // An empty dict in a list leaves no trace, so a list may have gaps.
    constexpr std::uint64_t kMostSlots = 10'000'000;
    Items& items = parent.as<List>()->items;
    const auto index = static_cast<std::uint64_t>(std::get<std::int64_t>(step));
    if (index >= items.size()) {
      slots_ += index + 1 - items.size();
      if (slots_ > kMostSlots) throw FormatError("its index in a list is past the limit");
      items.resize(index + 1, graph_.add(None{}));
    }
    items[index] = child;
  }

  Graph& graph_;
  Node* root_;
  std::map<std::pair<Node*, PathStep>, Node*> containers_;
  std::set<std::pair<Node*, PathStep>> taken_;
  std::uint64_t slots_ = 0;
};

}  // namespace

File merge(const Checkpoint& checkpoint, bool verify) {
  const Catalog& catalog = checkpoint.catalog;
  std::vector<ChunkOf> all;
  for (const Item& item : catalog.items) {
    for (const Chunk& chunk : item.chunks) all.push_back({&item, &chunk});
  }
  File file = open_chunks(checkpoint, all, verify);
  check_expansion(file.root());

  Nester nester(file.graph);
  std::span<Node* const> rest = file.root().as<List>()->items;
  for (const Item& item : catalog.items) {
    const auto chunks = rest.first(item.chunks.size());
    rest = rest.subspan(chunks.size());
    with_context([&] { return in_quotes(item.key); },
                 [&] {
                   nester.put(item.path, item.dtype
                                             ? merge_tensor(file.graph, item, *item.dtype, chunks)
                                             : parse_value(file, *chunks.front(), verify));
                 });
  }
  file.graph.set_root(nester.root());
  file.size += catalog.size;
  return file;
}

}  // namespace tensorkeep::dcp
