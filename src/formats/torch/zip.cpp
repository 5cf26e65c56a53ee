#include <unordered_map>

#include <fmt/format.h>

#include "base/json.hpp"
#include "formats/torch/files.hpp"
#include "formats/torch/loadable.hpp"
#include "formats/torch/pickle.hpp"
#include "formats/zip/checksums.hpp"
#include "formats/zip/layout.hpp"
#include "formats/zip/writer.hpp"
#include "io/source_storage.hpp"
#include "tensorkeep/text.hpp"
#include "value/compact.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

constexpr std::string_view kPickleRecord = "data.pkl";
constexpr std::string_view kMetadataRecord = ".tensorkeep/metadata";
constexpr int kMetadataVersion = 1;

/// The records of a torch zip, by their names inside its folder, wherever they are kept.
struct Records {
  /// A small one, verified, or none if it is absent.
  std::function<std::optional<std::string>(const std::string& name)> read;
  /// One that should have `size` bytes, or null if it is absent.
  std::function<StoragePtr(const std::string& name, std::uint64_t size)> open;
  /// One that is to be parsed, and so is within the limit for that. Null if it is absent.
  std::function<StoragePtr(const std::string& name)> open_to_parse;
};

Records records_in(const ZipReader& zip, const std::string& folder, bool salvage) {
  const auto read = [&zip, folder, salvage](const std::string& name) -> std::optional<std::string> {
    const ZipReader::Record* record = zip.find(folder + name);
    if (!record) return std::nullopt;
    if (!salvage) return zip.read(*record);
    if (record->is_cut) return std::nullopt;
    if (name == "byteorder") return record->size == std::size("big") - 1 ? "big" : "little";
    try {
      return zip.read(*record);
    } catch (const CorruptError&) {
      return std::nullopt;
    }
  };
  const auto open = [&zip, folder](const std::string& name, std::uint64_t size) {
    const ZipReader::Record* record = zip.find(folder + name);
    // If there was room for its descriptor, the file is not cut there but damaged.
    const bool is_lost =
        !record || (record->is_cut && record->size >= size + zip::kDescriptorCrcAndSize);
    return is_lost ? nullptr : zip.open(*record);
  };
  const auto open_to_parse = [&zip, folder](const std::string& name) {
    const ZipReader::Record* record = zip.find(folder + name);
    return record ? zip.open_to_parse(*record) : nullptr;
  };
  return {read, open, open_to_parse};
}

Records records_in(const Directory& folder) {
  const auto open = [&folder](const std::string& name, std::uint64_t /*size*/) -> StoragePtr {
    const std::size_t slash = name.find('/');
    if (!is_inside_folder(name) || name.rfind('/') != slash) return nullptr;
    try {
      const SourcePtr source =
          slash == std::string::npos
              ? folder.open(name)
              : folder.subfolder(name.substr(0, slash))->open(name.substr(slash + 1));
      return range_of(source, 0, source->size());
    } catch (const std::filesystem::filesystem_error& error) {
      if (!is_missing(error)) throw;
      return nullptr;
    }
  };
  const auto open_to_parse = [open](const std::string& name) {
    StoragePtr content = open(name, 0);
    if (content) check_record_size(name, content->size(), content->size());
    return content;
  };
  const auto read = [open_to_parse](const std::string& name) {
    const StoragePtr content = open_to_parse(name);
    return content ? std::optional(read_verified(content)) : std::nullopt;
  };
  return {read, open, open_to_parse};
}

/// A pickle holds NumPy's arrays whole, so it is parsed as it is read, and verified afterwards.
Node* parse_verified(const StoragePtr& pickle, Graph& graph, const TorchPickleHooks& hooks) {
  // The parser looks ahead only where reading twice is cheap.
  constexpr std::uint64_t kMostToHold = std::uint64_t{128} << 20;
  const bool is_held = pickle->access() != Access::Parallel && pickle->size() <= kMostToHold;
  const SourcePtr source = storage_source(is_held ? own(read_verified(pickle)) : pickle);
  Cursor input(*source, step_bytes(source->access()));
  try {
    Node* root = read_torch_pickle(input, graph, hooks);
    while (input.remaining() > 0) input.skip(input.peek(1).size());
    pickle->verify();
    return root;
  } catch (const Error&) {
    pickle->verify();  // A failed checksum is the better explanation.
    throw;
  }
}

Node* read_pickle_record(const Records& records, const std::string& stem, bool salvage,
                         File& file) {
  const StoragePtr pickle = records.open_to_parse(stem + ".pkl");
  const auto open_storage = [&](const std::string& key, std::uint64_t size, auto) {
    const std::string name = stem + "/" + key;
    const StoragePtr record = records.open(name, size);
    if (record && record->size() >= size) {
      if (record->size() > size) file.unused.push_back({name, records.open(name, size)});
      return slice(record, 0, size);
    }
    if (salvage) return range_of(storage_source(record ? record : own({})), 0, size);
    throw CorruptError(record ? fmt::format("record {} is truncated: it has {} of its {} bytes",
                                            in_quotes(name), record->size(), size)
                              : fmt::format("record {} is missing", in_quotes(name)),
                       Remedy::Action::Salvage);
  };
  return parse_verified(pickle ? pickle : own({}), file.graph, {.open_storage = open_storage});
}

bool is_big_endian(const Records& records, const ReadOptions& options) {
  const std::optional<std::string> order = records.read("byteorder");
  if (order && order != "little" && order != "big")
    throw CorruptError("it has the unknown byte order " + in_quotes(*order));
  return order ? order == "big" : options.big_endian;
}

Metadata read_metadata(const Records& records) {
  Metadata metadata;
  const std::optional<std::string> text = records.read(std::string(kMetadataRecord));
  if (!text) return metadata;
  auto notes = nlohmann::json::parse(*text, nullptr, false);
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
  for (const StorageUse& use : without_arrays(storages_of(root))) {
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

}  // namespace

// torch names the folder after the file. A zip that was unpacked and packed again may have none.
std::optional<std::string> find_saved_folder(const ZipReader& zip) {
  for (const auto& record : zip.records()) {
    const std::size_t start = record.name.find('/') + 1;
    if (std::string_view(record.name).substr(start) == kPickleRecord && !record.is_cut)
      return record.name.substr(0, start);
  }
  return std::nullopt;
}

void read_saved(ZipReader& zip, const ReadOptions& options, File& file) {
  const std::string folder = find_saved_folder(zip).value_or("");
  const Records records = records_in(zip, folder, options.salvage);
  if (const auto list =
          options.verify ? records.read(std::string(kChecksumRecord)) : std::nullopt) {
    std::unordered_map<std::string, Checksums> by_full_name;
    for (auto& [name, checksums] : parse_checksum_list(*list))
      by_full_name[folder + name] = std::move(checksums);
    zip.use_block_checksums(std::move(by_full_name));
  }
  file.graph.set_root(read_pickle_record(records, "data", options.salvage, file));
  if (zip.find(folder + "constants.pkl")) {
    file.format = Format::TorchScript;
    arrange_script_modules(file.graph, zip, folder);
    attach_constants(file.graph, *read_pickle_record(records, "constants", options.salvage, file));
  }
  if (is_big_endian(records, options)) swap_storages(file.root());
  file.metadata = read_metadata(records);
}

File read_unzipped(const Directory& folder, const ReadOptions& options) {
  if (folder.status("constants.pkl"))
    throw FormatError("it is an unzipped TorchScript archive", "Zip it again");
  const Records records = records_in(folder);
  File file{.metadata = read_metadata(records)};
  file.graph.set_root(read_pickle_record(records, "data", options.salvage, file));
  if (is_big_endian(records, options)) swap_storages(file.root());
  for (const StorageUse& use : storages_of(file.root())) file.size += use.storage->size();
  return file;
}

void write_torch_zip(Node& root, const Metadata& metadata, const SinkOpener& open) {
  TorchPickle pickle = write_torch_pickle(root, without_arrays(compact(root)));
  as_unsavable(
      [&] { check_record_size(kPickleRecord, pickle.content->size(), pickle.content->size()); });

  // There is no .format_version record: it would let torch compute offsets from its own writer's
  // layout instead of reading them.
  ZipWriter zip("archive/");
  zip.add(kPickleRecord, pickle.content);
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
