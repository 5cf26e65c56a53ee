#include "folders/dcp.hpp"

#include <map>

#include "bindings.hpp"
#include "store/client.hpp"
#include "store/step_reader.hpp"
#include "tensorkeep/text.hpp"
#include "value.hpp"

namespace tensorkeep::python {
namespace {

// As dcp::Chunk and dcp::Item, but with names where those have indices and codes.
struct NamedChunk {
  std::string shard;
  Shape offsets;
  Shape sizes;
};

struct NamedItem {
  std::string key;
  std::vector<dcp::PathStep> path;
  std::optional<std::string> dtype;
  Shape shape;
  std::vector<NamedChunk> chunks;
};

/// A part of one chunk of one item.
struct Box {
  std::size_t item;
  std::size_t chunk;
  Shape offsets;
  Shape sizes;
};

struct PiecePlace {
  std::string key;
  Shape offsets;
};

struct Opened {
  DirectoryPtr folder;
  bool verify;
  dcp::Checkpoint checkpoint;
};

void open_checkpoint(Opened* self, const Address& address, bool verify) {
  without_gil([&] {
    const DirectoryPtr folder = address.as_folder();
    const bool is_step =
        address.step || (!folder->status(dcp::kCatalogName) && Store::exists(*folder));
    new (self) Opened{
        folder, verify,
        is_step ? store::open_distributed(std::make_shared<store::Folder>(folder), address.step)
                : dcp::open_checkpoint(*folder, verify)};
  });
}

std::vector<NamedItem> items_of(const Opened& self) {
  std::vector<NamedItem> items;
  for (const dcp::Item& item : self.checkpoint.catalog.items) {
    NamedItem& named =
        items.emplace_back(NamedItem{item.key, item.path, std::nullopt, item.shape, {}});
    if (const std::optional<DType> dtype = item.dtype) named.dtype = info(*dtype).name;
    for (const dcp::Chunk& chunk : item.chunks)
      named.chunks.push_back(
          {self.checkpoint.catalog.files[chunk.file], chunk.offsets, chunk.sizes});
  }
  return items;
}

Value open_boxes(const Opened& self, const std::vector<Box>& boxes) {
  std::vector<dcp::ChunkOf> chunks;
  for (const Box& box : boxes) {
    const dcp::Item& item = self.checkpoint.catalog.items.at(box.item);
    chunks.push_back({&item, &item.chunks.at(box.chunk)});
  }
  File file = without_gil([&] { return dcp::open_chunks(self.checkpoint, chunks, self.verify); });
  const Items nodes = file.root().as<List>()->items;
  // Under its key, an error can name it.
  Dict named;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    auto* tensor = nodes[i]->as<Tensor>();
    if (tensor && is_plain(*tensor))
      *tensor = dcp::narrow(*tensor, boxes[i].offsets, boxes[i].sizes);
    named.pairs.emplace_back(file.graph.text(chunks[i].item->key), nodes[i]);
  }
  file.graph.set_root(file.graph.add(std::move(named)));
  return Value::root_of({std::move(file)});
}

std::vector<dcp::Piece> pieces_of(const std::vector<PiecePlace>& places, const Value& values) {
  std::vector<dcp::Piece> pieces;
  for (const auto& [key, offsets] : places)
    pieces.push_back({key, offsets, sequence_of(*values.node)->at(pieces.size())});
  return pieces;
}

std::string write_shard(const Address& address, int rank, const std::vector<PiecePlace>& places,
                        const Value& values) {
  return without_gil([&] {
    return dcp::write_shard(*address.as_folder(), rank, values.document->file.graph,
                            pieces_of(places, values));
  });
}

nb::bytes write_stored_shard(const Store& store, const std::string& name,
                             const std::vector<PiecePlace>& places, const Value& values,
                             bool is_self_contained) {
  const std::string receipt = without_handlers([&] {
    Graph& graph = values.document->file.graph;
    graph.set_root(dcp::shard_value(graph, pieces_of(places, values)));
    return store.client()->write_shard(name, graph, is_self_contained);
  });
  return nb::bytes(receipt.data(), receipt.size());
}

dcp::Catalog catalog_of(const std::vector<NamedItem>& items) {
  dcp::Catalog catalog;
  std::map<std::string_view, std::size_t> files;
  for (const auto& [key, path, dtype, shape, chunks] : items) {
    dcp::Item& item =
        catalog.items.emplace_back(dcp::Item{key, path, dtype_named(dtype.value_or("")), shape});
    if (dtype && !item.dtype)
      throw UnsavableError(in_quotes(key) + " has the unknown dtype " + *dtype);
    for (const auto& [file, offsets, sizes] : chunks) {
      const auto [entry, is_new] = files.try_emplace(file, files.size());
      if (is_new) catalog.files.push_back(file);
      item.chunks.push_back({entry->second, offsets, sizes});
    }
  }
  return catalog;
}

void commit(const Address& address, const std::vector<NamedItem>& items,
            const std::vector<std::string>& old_shards) {
  without_gil([&] { dcp::commit(*address.as_folder(), catalog_of(items), old_shards); });
}

void commit_step(const Store& store, std::int64_t step, const std::vector<NamedItem>& items,
                 const std::vector<nb::bytes>& receipts, const Metrics& metrics, bool overwrite) {
  std::vector<std::string> texts;
  for (const nb::bytes& receipt : receipts) texts.emplace_back(receipt.c_str(), receipt.size());
  without_handlers(
      [&] { store.client()->commit_shards(step, catalog_of(items), texts, {metrics, overwrite}); });
}

}  // namespace

void bind_dcp(nb::module_& module) {
  nb::class_<NamedChunk>(module, "Chunk")
      .def(nb::init<std::string, Shape, Shape>(), "shard"_a, "offsets"_a, "sizes"_a)
      .def_ro("shard", &NamedChunk::shard)
      .def_ro("offsets", &NamedChunk::offsets)
      .def_ro("sizes", &NamedChunk::sizes);
  nb::class_<NamedItem>(module, "Item", "src/folders/dcp_catalog.hpp documents its fields.")
      .def(nb::init<std::string, std::vector<dcp::PathStep>, std::optional<std::string>, Shape,
                    std::vector<NamedChunk>>(),
           "key"_a, "path"_a, "dtype"_a.none(), "shape"_a, "chunks"_a)
      .def_ro("key", &NamedItem::key)
      .def_ro("path", &NamedItem::path)
      .def_ro("dtype", &NamedItem::dtype)
      .def_ro("shape", &NamedItem::shape)
      .def_ro("chunks", &NamedItem::chunks);
  nb::class_<Box>(module, "Box")
      .def(nb::init<std::size_t, std::size_t, Shape, Shape>(), "item"_a, "chunk"_a, "offsets"_a,
           "sizes"_a);
  nb::class_<PiecePlace>(module, "PiecePlace")
      .def(nb::init<std::string, Shape>(), "key"_a, "offsets"_a);
  nb::class_<Opened>(module, "ShardedCheckpoint", "The catalog of a distributed checkpoint.")
      .def("__init__", &open_checkpoint, "folder"_a, "verify"_a)
      .def_prop_ro("checksum", [](const Opened& self) { return self.checkpoint.catalog.checksum; })
      .def("items", &items_of)
      .def("open", &open_boxes, "boxes"_a,
           "A dict with a node for each box. Plain tensors are cut to it.");
  module.def("write_shard", &write_shard, "folder"_a, "rank"_a, "places"_a, "values"_a);
  module.def(
      "begin_save",
      [](const Address& address) {
        return without_gil([&] {
          if (address.step || Store::exists(*address.as_folder())) {
            throw PathError("it is a store, so pass store= and step= in place of checkpoint_id",
                            address.label(), std::errc::invalid_argument);
          }
          return dcp::begin_save(*address.as_folder());
        });
      },
      "folder"_a);
  module.def("commit_shards", &commit, "folder"_a, "items"_a, "old_shards"_a);
  module.def("write_stored_shard", &write_stored_shard, "store"_a, "name"_a, "places"_a, "values"_a,
             "is_self_contained"_a);
  module.def("commit_step", &commit_step, "store"_a, "step"_a, "items"_a, "receipts"_a, "metrics"_a,
             "overwrite"_a);
}

}  // namespace tensorkeep::python
