#include "formats/zipped.hpp"

#include <set>

#include "base/little_endian.hpp"
#include "formats/numpy/numpy.hpp"
#include "formats/torch/files.hpp"
#include "formats/zip/framing.hpp"
#include "formats/zip/layout.hpp"
#include "value/views.hpp"

namespace tensorkeep {
namespace {

/// What it is, if it is of a known format that we do not read, and else null.
const char* other_format(const ZipReader& zip) {
  constexpr const char* kOldScript = "a TorchScript archive from before torch 1.3";
  constexpr std::pair<std::string_view, const char*> kTelltales[] = {
      {"/.data/extern_modules", "a torch.package archive; open it with torch.package"},
      {"/attributes.pkl", kOldScript},
      {"model.weights.h5", "a Keras model, which tensorkeep does not read"},
  };
  for (const auto& record : zip.records()) {
    for (const auto& [suffix, what] : kTelltales) {
      if (record.name.ends_with(suffix)) return what;
    }
    if (record.name.ends_with("/model.json") &&
        zip.find(record.name.substr(0, record.name.rfind('/')) + "/version"))
      return kOldScript;
  }
  return nullptr;
}

[[noreturn]] void refuse(const ZipReader& zip, const ReadOptions& options) {
  if (const char* format = other_format(zip)) throw FormatError(std::string("it is ") + format);
  if (options.salvage)
    throw CorruptError("nothing can be salvaged: its data.pkl, which names the tensors, is lost");
  throw FormatError("it is a zip, but not a torch checkpoint: it has no data.pkl");
}

/// An .npz names its arrays only beside their data, and in the directory at its end.
void note_lost_arrays(const SourcePtr& source, File& file) {
  std::set<std::string> listed;
  try {
    const ZipReader whole(source, true);
    for (const auto& record : whole.records())
      listed.insert(record.name.substr(0, record.name.rfind('.')));
  } catch (const CorruptError&) {
    file.lost.emplace_back("(any further arrays, whose names are lost too)");
    return;
  }
  Pairs& arrays = file.root().as<Dict>()->pairs;
  std::erase_if(arrays, [&](const auto& pair) {
    return listed.erase(pair.first->template as<Text>()->utf8) == 0;
  });
  file.lost.assign(listed.begin(), listed.end());
}

/// `read(zip, file)` gives the file its value. What it leaves unopened can still be verified.
template <class Read>
File read_zip(const SourcePtr& source, const ReadOptions& options, const Read& read) {
  const auto zip =
      options.salvage ? salvage_zip(source) : std::make_shared<ZipReader>(source, options.verify);
  File file{.has_checksums = zip->has_checksums(), .size = zip->end().zip_size};
  read(*zip, file);
  if (options.salvage) return file;
  for (const ZipReader::Record* record : zip->unopened()) {
    if (record->is_readable()) file.unused.push_back({record->name, zip->open(*record)});
  }
  file.unused.push_back({"", deferred_check([zip, source] { check_zip_framing(*zip, *source); })});
  return file;
}

}  // namespace

bool starts_as_zip(std::string_view head) {
  return !head.empty() && zip::kLocalSignature.starts_with(head.substr(0, 4));
}

// torch writes data.pkl first, and TorchScript its data/ folder.
bool starts_as_torch_zip(std::string_view head) {
  if (!starts_as_zip(head) || head.size() < zip::kLocalBytes) return false;
  const std::string_view first = head.substr(zip::kLocalBytes, get<std::uint16_t>(head, 26));
  const std::string_view inside = first.substr(first.find('/') + 1);
  return inside == "data.pkl" || inside == "data/0";
}

bool is_padded_as_torchs(std::string_view head) {
  if (!starts_as_torch_zip(head)) return false;
  const std::size_t extra = zip::kLocalBytes + get<std::uint16_t>(head, 26);
  return head.size() > extra && head.substr(extra).starts_with(zip::kPaddingField);
}

File read_zipped(const SourcePtr& source, const ReadOptions& options) {
  return read_zip(source, options, [&](ZipReader& zip, File& file) {
    if (find_saved_folder(zip)) return read_saved(zip, options, file);
    if (is_exported(zip)) return read_exported(zip, options, file);
    if (!is_npz(zip)) refuse(zip, options);
    read_npz(zip, options, file);
    if (options.salvage) note_lost_arrays(source, file);
  });
}

File read_saved_zip(const SourcePtr& source, const ReadOptions& options) {
  return read_zip(source, options, [&](ZipReader& zip, File& file) {
    if (!find_saved_folder(zip)) refuse(zip, options);
    read_saved(zip, options, file);
  });
}

bool is_plain_archive(const ZipReader& zip) {
  return !find_saved_folder(zip) && !is_exported(zip) && !is_npz(zip) && !other_format(zip);
}

}  // namespace tensorkeep
