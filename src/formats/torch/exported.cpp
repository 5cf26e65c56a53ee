#include <algorithm>
#include <map>

#include <fmt/format.h>

#include "base/json.hpp"
#include "base/limits.hpp"
#include "formats/torch/files.hpp"
#include "formats/zipped.hpp"
#include "tensorkeep/context.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

// The weights of what torch.export.save writes. The programs themselves are never parsed.
//
//   Up to torch 2.7   serialized_state_dict.pt (at first .json), which is a torch file.
//   torch 2.8         FOLDER/data/weights/PROGRAM.pt, which is one too.
//   Since then        FOLDER/data/weights/PROGRAM_weights_config.json, which gives each tensor's
//                     view of a record beside it.
//
// Tensors that are not in the state dict are kept in the same way, as "constants".

namespace tensorkeep {
namespace {

using nlohmann::json;
using Record = ZipReader::Record;

const Record* find_old_layout(const ZipReader& zip, std::string_view what) {
  const Record* record = zip.find(fmt::format("serialized_{}.pt", what));
  return record ? record : zip.find(fmt::format("serialized_{}.json", what));
}

std::optional<std::string> find_folder(const ZipReader& zip) {
  for (const Record& record : zip.records()) {
    const std::size_t start = record.name.find('/') + 1;
    if (std::string_view(record.name).substr(start) == "archive_format")
      return record.name.substr(0, start);
  }
  return std::nullopt;
}

/// By the numbers of ScalarType in torch's export schema.
std::optional<DType> dtype_numbered(std::int64_t number) {
  static const std::map<std::int64_t, DType> kDTypes{
      {1, DType::UInt8},           {2, DType::Int8},
      {3, DType::Int16},           {4, DType::Int32},
      {5, DType::Int64},           {6, DType::Float16},
      {7, DType::Float32},         {8, DType::Float64},
      {9, DType::Complex32},       {10, DType::Complex64},
      {11, DType::Complex128},     {12, DType::Bool},
      {13, DType::BFloat16},       {28, DType::UInt16},
      {29, DType::Float8E4M3FN},   {30, DType::Float8E5M2},
      {31, DType::Float8E4M3FNUZ}, {32, DType::Float8E5M2FNUZ},
      {33, DType::Float8E8M0FNU},  {34, DType::UInt32},
      {35, DType::UInt64}};
  const auto found = kDTypes.find(number);
  return found == kDTypes.end() ? std::nullopt : std::optional(found->second);
}

std::int64_t integer(const json& value) {
  if (!value.is_number_integer()) throw CorruptError("its description is malformed");
  return value.get<std::int64_t>();
}

Shape sizes(const json& list) {
  Shape shape;
  for (const json& size : list) shape.push_back(integer(size.at("as_int")));
  return shape;
}

std::string device_in(const json& device) {
  std::string name = device.at("type");
  if (name.size() > limits::kDeviceBytes) throw CorruptError("its device is malformed");
  const auto index = device.find("index");
  return index == device.end() || index->is_null() ? name
                                                   : fmt::format("{}:{}", name, integer(*index));
}

class ExportReader {
 public:
  ExportReader(const ZipReader& zip, const ReadOptions& options, File& file)
      : zip_(zip), options_(options), file_(file) {}

  Node* read_old_layout() {
    const Record* constants = find_old_layout(zip_, "constants");
    return with_constants(read_nested(*find_old_layout(zip_, "state_dict")),
                          constants ? read_nested(*constants) : nullptr);
  }

  /// The state dict, or if there are several programs, a dict of those.
  Node* read_programs(const std::string& folder) {
    const std::string prefix = folder + "models/";
    constexpr std::string_view kSuffix = ".json";
    Dict programs;
    for (const Record& record : zip_.records()) {
      if (!record.name.starts_with(prefix) || !record.name.ends_with(kSuffix)) continue;
      std::string name = record.name.substr(prefix.size());
      name.resize(name.size() - kSuffix.size());
      Node* weights = read_tensors(folder, name, "weights");
      if (!weights)
        throw CorruptError(fmt::format("the weights of program {} are missing", in_quotes(name)));
      programs.pairs.emplace_back(file_.graph.text(name),
                                  with_constants(weights, read_tensors(folder, name, "constants")));
    }
    if (programs.pairs.empty()) {
      throw FormatError("it is a .pt2 of compiled code alone, with no exported program's weights",
                        "Open it with torch._inductor.aoti_load_package");
    }
    return programs.pairs.size() == 1 ? programs.pairs.front().second
                                      : file_.graph.add(std::move(programs));
  }

 private:
  /// `kind` is "weights" or "constants". Null if the program has no such records.
  Node* read_tensors(const std::string& folder, const std::string& program, std::string_view kind) {
    const std::string place = fmt::format("{}data/{}/", folder, kind);
    if (const Record* nested = zip_.find(place + program + ".pt")) return read_nested(*nested);
    const Record* config = zip_.find(fmt::format("{}{}_{}_config.json", place, program, kind));
    if (!config) return nullptr;
    if (config->size > limits::kHeaderBytes)
      throw FormatError(fmt::format("record {} is past the limit", in_quotes(config->name)));
    try {
      return read_config(json::parse(zip_.read(*config)).at("config"), place);
    } catch (const json::exception&) {
      throw CorruptError(fmt::format("record {} is malformed", in_quotes(config->name)));
    }
  }

  Node* read_config(const json& config, const std::string& place) {
    std::multimap<std::uint64_t, std::pair<Node*, Node*>> in_file_order;
    for (const auto& entry : config.items()) {
      const json& payload = entry.value();
      // That is an object of torch's, which only the program has a use for.
      if (payload.at("tensor_meta").is_null()) continue;
      const std::string name = place + payload.at("path_name").get<std::string>();
      const Record* record = zip_.find(name);
      if (!record) throw CorruptError(fmt::format("record {} is missing", in_quotes(name)));
      Node* tensor = with_context([&] { return in_quotes(entry.key()); },
                                  [&] {
                                    return payload.at("use_pickle").get<bool>()
                                               ? read_nested(*record)
                                               : file_.graph.add(view_of(*record, payload));
                                  });
      in_file_order.emplace(record->header_offset,
                            std::pair(file_.graph.text(entry.key()), tensor));
    }
    Dict tensors{.ordered = true};
    for (const auto& [offset, pair] : in_file_order) tensors.pairs.push_back(pair);
    return file_.graph.add(std::move(tensors));
  }

  Tensor view_of(const Record& record, const json& payload) {
    constexpr std::int64_t kStrided = 7;
    const json& meta = payload.at("tensor_meta");
    if (integer(meta.at("layout")) != kStrided) throw FormatError("it is not a strided tensor");
    StoragePtr& storage = storages_[&record];
    if (!storage) storage = zip_.open(record);
    const std::optional<DType> dtype = dtype_numbered(integer(meta.at("dtype")));
    if (!dtype) {
      const Tensor unknown = tensor_of_unknown_dtype(
          file_.graph, "number " + meta.at("dtype").dump(), sizes(meta.at("sizes")), storage);
      check_bounds(unknown);
      return unknown;
    }
    Tensor tensor{.dtype = *dtype,
                  .requires_grad = meta.at("requires_grad").get<bool>(),
                  .is_parameter = payload.at("is_param").get<bool>(),
                  .shape = sizes(meta.at("sizes")),
                  .strides = sizes(meta.at("strides")),
                  .offset = integer(meta.at("storage_offset").at("as_int")),
                  .storage = storage,
                  .device = device_in(meta.at("device"))};
    // A fake tensor is saved with no bytes. torch would make up zeros for it.
    if (tensor.device == "meta" || (record.size == 0 && std::ranges::count(tensor.shape, 0) == 0)) {
      tensor.storage = nullptr;
      tensor.device = "meta";
    }
    check_bounds(tensor);
    return tensor;
  }

  Node* read_nested(const Record& record) {
    Node*& root = nested_[&record];
    if (root) return root;
    if (record.size == 0) return root = file_.graph.add(Dict{});
    const StoragePtr content = zip_.open(record);
    const File inner =
        with_context([&] { return "record " + in_quotes(record.name); },
                     [&] { return read_saved_zip(storage_source(content), options_); });
    file_.has_checksums &= inner.has_checksums;
    file_.unused.push_back({record.name, content});
    return root = Copier(file_.graph).copy(inner.root());
  }

  /// The constants become an attribute, so that they are listed but are not among the weights.
  Node* with_constants(Node* weights, Node* constants) {
    if (!weights->is<Dict>()) throw CorruptError("its weights are not a state dict");
    Dict result{.pairs = weights->as<Dict>()->pairs, .ordered = true};
    if (constants && constants->is<Dict>()) {
      Dict tensors{constants->as<Dict>()->pairs};
      std::erase_if(tensors.pairs,
                    [](const auto& pair) { return !pair.second->template is<Tensor>(); });
      if (!tensors.pairs.empty()) {
        result.attributes = file_.graph.add(
            Dict{{{file_.graph.text("constants"), file_.graph.add(std::move(tensors))}}});
      }
    }
    return file_.graph.add(std::move(result));
  }

  const ZipReader& zip_;
  const ReadOptions& options_;
  File& file_;
  std::map<const Record*, StoragePtr> storages_;
  std::map<const Record*, Node*> nested_;
};

}  // namespace

bool is_exported(const ZipReader& zip) {
  return find_old_layout(zip, "state_dict") || find_folder(zip);
}

void read_exported(const ZipReader& zip, const ReadOptions& options, File& file) {
  ExportReader reader(zip, options, file);
  const std::optional<std::string> folder = find_folder(zip);
  const Record* order = folder ? zip.find(*folder + "byteorder") : nullptr;
  if (order && zip.read(*order) != "little")
    throw FormatError("it is a .pt2 from a big-endian machine");
  file.format = Format::Exported;
  file.graph.set_root(folder ? reader.read_programs(*folder) : reader.read_old_layout());
}

}  // namespace tensorkeep
