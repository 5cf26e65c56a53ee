#include "api/model_folder.hpp"

#include <algorithm>
#include <array>
#include <regex>

#include "base/limits.hpp"
#include "folders/folder.hpp"
#include "folders/sharded.hpp"

namespace tensorkeep {
namespace {

using Kind = Directory::Status::Kind;

/// In any library's format. They would be the old weights beside the new.
bool names_weights(const std::string& name) {
  constexpr auto kSuffixes = std::to_array<std::string_view>(
      {".bin", ".gguf", ".h5", ".msgpack", ".onnx", ".ot", ".tflite"});
  return names_checkpoint(name) || name.find(".index.") != std::string::npos ||
         std::ranges::any_of(kSuffixes, [&](auto suffix) { return name.ends_with(suffix); });
}

/// Such as sentence-transformers' "1_Pooling". Others hold checkpoints, or exports of the model.
bool names_part_of_model(const std::string& folder) {
  static const std::regex kPart(R"(\d+_\w+|additional_chat_templates|tokenizer)");
  return std::regex_match(folder, kPart);
}

bool are_equal(const Directory& one, const Directory& other, const std::string& name) {
  const SourcePtr a = one.open(name);
  const SourcePtr b = other.open(name);
  return a->size() == b->size() && a->size() <= limits::kHeaderBytes &&
         a->read_string(0, a->size()) == b->read_string(0, b->size());
}

void copy_file(const Directory& from, const Directory& to, const std::string& name) {
  copy(from.open(name), *to.create(name, Directory::Creation::Replace));
}

/// transformers casts the weights to this as it loads them. Returns whether it was rewritten.
bool write_config_with_dtype(const Directory& from, const Directory& to, DType dtype) {
  const SourcePtr source = from.open("config.json");
  if (source->size() > limits::kHeaderBytes) return false;
  // As text, since Python writes values such as Infinity that JSON does not have.
  static const std::regex kField(R"re(("(torch_)?dtype" ?: ?")b?float\d\d")re");
  const std::string config = std::regex_replace(source->read_string(0, source->size()), kField,
                                                "$01" + std::string(info(dtype).name) + '"');
  write_whole(*to.create("config.json", Directory::Creation::Replace), config);
  return true;
}

}  // namespace

std::optional<ModelFolder> ModelFolder::at(const Address& address, const File& file) {
  if (address.step || file.format == Format::Store || file.format == Format::Distributed)
    return std::nullopt;
  if (!address.name.empty()) {
    const std::optional<Directory::Status> status = address.folder->status(address.name);
    if (!status || status->kind != Kind::Folder) return std::nullopt;
  }
  ModelFolder model;
  model.folder_ = address.as_folder();
  model.names_ = model.folder_->list();
  std::ranges::sort(model.names_);
  model.weights_ = find_model_file(model.names_).value_or("");
  return model.weights_.empty() ? std::nullopt : std::optional(model);
}

std::string stem_of_weights(const std::string& name) {
  for (const char* stem : {"adapter_model", "diffusion_pytorch_model"}) {
    if (name.starts_with(stem) && names_weights(name)) return stem;
  }
  return "";
}

std::string ModelFolder::stem() const { return stem_of_weights(weights_); }

void ModelFolder::require_room_in(const Directory& to) const {
  const std::vector<std::string> present = to.list();
  if (std::ranges::any_of(present, names_weights)) return;
  for (const std::string& name : present) {
    if (name.starts_with('.') || !std::ranges::binary_search(names_, name) ||
        to.status(name).value_or(Directory::Status{Kind::Other}).kind != Kind::File ||
        are_equal(*folder_, to, name))
      continue;
    throw PathError("the model's own file of this name would replace it. Choose another folder",
                    to.location(name), std::errc::file_exists);
  }
}

std::vector<std::string> ModelFolder::copy_other_files(const Directory& to,
                                                       std::optional<DType> dtype) const {
  const bool is_in_place = folder_->identity() == to.identity();
  std::vector<std::string> written;
  for (const std::string& name : names_) {
    if (name == "config.json" && dtype && write_config_with_dtype(*folder_, to, *dtype)) {
      written.push_back(to.location(name));
      continue;
    }
    if (is_in_place || name.starts_with('.') || names_weights(name)) continue;
    const std::optional<Directory::Status> status = folder_->status(name);
    if (status && status->kind == Kind::File) {
      copy_file(*folder_, to, name);
      written.push_back(to.location(name));
    } else if (status && status->kind == Kind::Folder && names_part_of_model(name)) {
      const DirectoryPtr part = folder_->subfolder(name);
      const DirectoryPtr target = to.subfolder(name);
      target->make();
      for (const std::string& inner : part->list()) {
        if (part->status(inner).value_or(Directory::Status{Kind::Other}).kind != Kind::File)
          continue;
        copy_file(*part, *target, inner);
        written.push_back(target->location(inner));
      }
    }
  }
  return written;
}

}  // namespace tensorkeep
