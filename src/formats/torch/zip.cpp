#include <unordered_map>

#include <fmt/format.h>

#include "base/json.hpp"
#include "formats/torch/files.hpp"
#include "formats/torch/loadable.hpp"
#include "formats/torch/pickle.hpp"
#include "formats/zip/checksums.hpp"
#include "formats/zip/framing.hpp"
#include "formats/zip/layout.hpp"
#include "formats/zip/writer.hpp"
#include "tensorkeep/text.hpp"
#include "value/compact.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

constexpr std::string_view kPickleRecord = "data.pkl";
constexpr std::string_view kMetadataRecord = ".tensorkeep/metadata";
constexpr int kMetadataVersion = 1;

[[noreturn]] void refuse_foreign_zip(const ZipReader& zip) {
  constexpr std::pair<std::string_view, std::string_view> kTelltales[] = {
      {"/.data/extern_modules", "a torch.package archive; open it with torch.package"},
      {"/model.json", "a TorchScript archive from before torch 1.3"},
      {".npy", "a NumPy .npz archive; open it with numpy.load"},
      {"model.weights.h5", "a Keras model"},
      {"MAR-INF/MANIFEST.json", "a TorchServe archive; unzip it and open the weights inside"},
  };
  for (const auto& [suffix, what] : kTelltales) {
    for (const auto& record : zip.records()) {
      if (record.name.ends_with(suffix)) throw FormatError(fmt::format("it is {}", what));
    }
  }
  throw FormatError("it is a zip, but not a torch checkpoint: it has no data.pkl",
                    "If it holds a checkpoint, unzip it first");
}

// torch names the folder after the file. A zip that was unpacked and packed again may have none.
std::string find_folder(const ZipReader& zip) {
  for (const auto& record : zip.records()) {
    const std::size_t start = record.name.find('/') + 1;
    if (std::string_view(record.name).substr(start) == kPickleRecord) {
      return record.name.substr(0, start);
    }
  }
  refuse_foreign_zip(zip);
}

Node* read_pickle_record(const ZipReader& zip, const std::string& stem, File& file) {
  const SourcePtr pickle = storage_source(own(zip.read(*zip.find(stem + ".pkl"))));
  Cursor input(*pickle);
  const auto open_storage = [&](const std::string& key, std::uint64_t size, auto) {
    const std::string name = stem + "/" + key;
    const ZipReader::Record* record = zip.find(name);
    if (!record) throw CorruptError(fmt::format("record {} is missing", in_quotes(name)));
    if (record->size < size) {
      throw CorruptError(fmt::format("record {} is truncated: it has {} of its {} bytes",
                                     in_quotes(name), record->size, size));
    }
    if (record->size > size) file.unused.push_back({name, zip.open(*record)});
    return slice(zip.open(*record), 0, size);
  };
  return read_torch_pickle(input, file.graph, {.open_storage = open_storage});
}

Metadata read_metadata(const ZipReader& zip, const std::string& folder) {
  Metadata metadata;
  const ZipReader::Record* record = zip.find(folder + std::string(kMetadataRecord));
  if (!record) return metadata;
  auto notes = nlohmann::json::parse(zip.read(*record), nullptr, false);
  if (!notes.is_object() || notes["version"] != kMetadataVersion) {
    throw FormatError("its metadata is malformed, or from a newer tensorkeep",
                      "Upgrade tensorkeep");
  }
  for (const auto& [key, value] : notes["metadata"].items()) {
    if (value.is_string()) metadata[key] = value;
  }
  return metadata;
}

void swap_storages(Node& root) {
  for (const StorageUse& use : storages_of(root)) {
    const DType dtype = use.tensors.front()->as<Tensor>()->dtype;
    const StoragePtr swapped = swap_bytes(use.storage, dtype);
    for (Node* node : use.tensors) {
      Tensor& tensor = *node->as<Tensor>();
      if (info(tensor.dtype).size != info(dtype).size) {
        throw FormatError("it is big-endian, and views one storage as elements of different sizes");
      }
      tensor.storage = swapped;
    }
  }
}

// A frozen or traced module keeps tensors among its constants, which its code calls CONSTANTS.cN.
void attach_constants(Graph& graph, const Node& constants) {
  const auto* module = graph.root()->as<Object>();
  const Items* values = sequence_of(constants);
  if (!module || !module->state || !module->state->is<Dict>() || !values || values->empty()) return;
  Dict named;
  for (Node* value : *values) {
    named.pairs.emplace_back(graph.text(fmt::format("c{}", named.pairs.size())), value);
  }
  module->state->as<Dict>()->pairs.emplace_back(graph.text("CONSTANTS"),
                                                graph.add(std::move(named)));
}

void read_saved(ZipReader& zip, bool verify, File& file) {
  const std::string folder = find_folder(zip);
  if (const auto* list = zip.find(folder + std::string(kChecksumRecord)); list && verify) {
    std::unordered_map<std::string, Checksums> by_full_name;
    for (auto& [name, checksums] : parse_checksum_list(zip.read(*list))) {
      by_full_name[folder + name] = std::move(checksums);
    }
    zip.use_block_checksums(std::move(by_full_name));
  }
  file.graph.set_root(read_pickle_record(zip, folder + "data", file));
  if (zip.find(folder + "constants.pkl")) {
    file.format = Format::TorchScript;
    arrange_script_modules(file.graph, zip, folder);
    attach_constants(file.graph, *read_pickle_record(zip, folder + "constants", file));
  }
  if (is_big_endian(zip, folder)) swap_storages(*file.graph.root());
  file.metadata = read_metadata(zip, folder);
}

/// `read(zip, file)` gives the file its value. What it leaves unopened can still be verified.
template <class Read>
File read_zip(const SourcePtr& source, bool verify, const Read& read) {
  const auto zip = std::make_shared<ZipReader>(source, verify);
  File file{.has_checksums = zip->has_checksums(), .size = zip->end().zip_size};
  read(*zip, file);
  for (const ZipReader::Record* record : zip->unopened()) {
    if (record->is_readable()) file.unused.push_back({record->name, zip->open(*record)});
  }
  file.unused.push_back({"", deferred_check([zip, source] { check_zip_framing(*zip, *source); })});
  return file;
}

}  // namespace

bool is_big_endian(const ZipReader& zip, const std::string& folder) {
  const ZipReader::Record* record = zip.find(folder + "byteorder");
  const std::string order = record ? zip.read(*record) : "little";
  if (order != "little" && order != "big") {
    throw CorruptError("it has the unknown byte order " + in_quotes(order));
  }
  return order == "big";
}

bool starts_as_zip(std::string_view head) {
  return !head.empty() && zip::kLocalSignature.starts_with(head.substr(0, 4));
}

// torch writes data.pkl first, and TorchScript its data/ folder.
bool starts_as_torch_zip(std::string_view head) {
  return starts_as_zip(head) && (head.find("/data.pkl") != std::string_view::npos ||
                                 head.find("/data/0") != std::string_view::npos);
}

File read_saved_zip(const SourcePtr& source, bool verify) {
  return read_zip(source, verify,
                  [&](ZipReader& zip, File& file) { read_saved(zip, verify, file); });
}

File read_torch_zip(const SourcePtr& source, bool verify) {
  return read_zip(source, verify, [&](ZipReader& zip, File& file) {
    if (!is_exported(zip)) return read_saved(zip, verify, file);
    file.format = Format::Exported;
    file.graph.set_root(read_exported(zip, verify, file));
  });
}

void write_torch_zip(Node& root, const Metadata& metadata, const SinkOpener& open) {
  TorchPickle pickle = write_torch_pickle(root, compact(root));
  as_unsavable([&] { check_record_size(kPickleRecord, pickle.bytes.size(), pickle.bytes.size()); });

  // There is no .format_version record: it would let torch compute offsets from its own writer's
  // layout instead of reading them.
  ZipWriter zip("archive/");
  zip.add(kPickleRecord, own(std::move(pickle.bytes)));
  zip.add("byteorder", own("little"));
  for (std::size_t key = 0; key < pickle.storages.size(); ++key) {
    zip.add(fmt::format("data/{}", key), std::move(pickle.storages[key]));
  }
  zip.add("version", own("3\n"));
  if (!metadata.empty()) {
    zip.add(kMetadataRecord,
            own(dump_json(nlohmann::json{{"version", kMetadataVersion}, {"metadata", metadata}})));
  }

  const std::unique_ptr<Sink> sink = open();
  zip.write(*sink);
  sink->commit();
}

}  // namespace tensorkeep
