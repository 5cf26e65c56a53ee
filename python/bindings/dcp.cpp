#include "dcp.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "base/text.hpp"
#include "folders/dcp.hpp"
#include "streams.hpp"
#include "tensorkeep/error.hpp"
#include "value.hpp"

namespace tensorkeep::python {
namespace {

// Items and chunks as _core.pyi describes them.
using ChunkRow = std::tuple<std::string, Shape, Shape>;
using ItemRow = std::tuple<std::string, std::vector<dcp::PathStep>, std::optional<std::string>,
                           Shape, std::vector<ChunkRow>>;
using Request = std::tuple<std::size_t, std::size_t, Shape, Shape>;

struct Opened {
  DirectoryPtr folder;
  bool verify;
  dcp::Catalog catalog;
};

void open_checkpoint(Opened* self, nb::handle folder, bool verify) {
  const DirectoryPtr directory = make_directory(folder);
  without_gil(
      [&] { return new (self) Opened{directory, verify, dcp::open_catalog(*directory, verify)}; });
}

std::vector<ItemRow> rows_of(const Opened& self) {
  std::vector<ItemRow> rows;
  for (const dcp::Item& item : self.catalog.items) {
    std::vector<ChunkRow> chunks;
    for (const dcp::Chunk& chunk : item.chunks)
      chunks.emplace_back(self.catalog.files[chunk.file], chunk.offsets, chunk.sizes);
    std::optional<std::string> dtype;
    if (const std::optional<DType> known = item.dtype) dtype = info(*known).name;
    rows.emplace_back(item.key, item.path, dtype, item.shape, std::move(chunks));
  }
  return rows;
}

Value open_boxes(const Opened& self, const std::vector<Request>& requests) {
  std::vector<dcp::ChunkOf> chunks;
  for (const auto& [item, chunk, offsets, sizes] : requests) {
    chunks.push_back({&self.catalog.items.at(item), &self.catalog.items.at(item).chunks.at(chunk)});
  }
  File file = without_gil(
      [&] { return dcp::open_chunks(*self.folder, self.catalog, chunks, self.verify); });
  const Items nodes = file.root().as<List>()->items;
  // Under its key, an error can name it.
  Dict named;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    auto* tensor = nodes[i]->as<Tensor>();
    if (tensor && dcp::is_plain(*tensor))
      *tensor = dcp::narrow(*tensor, std::get<2>(requests[i]), std::get<3>(requests[i]));
    named.pairs.emplace_back(file.graph.text(chunks[i].item->key), nodes[i]);
  }
  file.graph.set_root(file.graph.add(std::move(named)));
  return Value::root_of({std::move(file)});
}

std::string write_shard(nb::handle folder, int rank,
                        const std::vector<std::pair<std::string, Shape>>& places,
                        const Value& values) {
  std::vector<dcp::Piece> pieces;
  for (const auto& [key, offsets] : places)
    pieces.push_back({key, offsets, sequence_of(*values.node)->at(pieces.size())});
  return without_gil([&, directory = make_directory(folder)] {
    return dcp::write_shard(*directory, rank, values.document->file.graph, std::move(pieces));
  });
}

void commit(nb::handle folder, const std::vector<ItemRow>& rows,
            const std::vector<std::string>& old_shards) {
  dcp::Catalog catalog;
  std::map<std::string_view, std::size_t> files;
  for (const auto& [key, path, dtype, shape, chunks] : rows) {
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
  without_gil([&, directory = make_directory(folder)] {
    dcp::commit(*directory, std::move(catalog), old_shards);
  });
}

}  // namespace

void bind_dcp(nb::module_& module) {
  nb::class_<Opened>(module, "ShardedCheckpoint")
      .def("__init__", &open_checkpoint)
      .def_prop_ro("checksum", [](const Opened& self) { return self.catalog.checksum; })
      .def("items", &rows_of)
      .def("open", &open_boxes);
  module.def("write_shard", &write_shard);
  module.def("list_shards", [](nb::handle folder) {
    return without_gil(
        [directory = make_directory(folder)] { return dcp::list_shards(*directory); });
  });
  module.def("commit_shards", &commit);
}

}  // namespace tensorkeep::python
