#include "formats/registry.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include <fmt/format.h>

#include "base/text.hpp"
#include "folders/dcp.hpp"
#include "folders/sharded.hpp"
#include "formats/pickle/opcodes.hpp"
#include "formats/safetensors/header.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/torch/files.hpp"
#include "formats/zip/end.hpp"
#include "formats/zip/layout.hpp"
#include "tensorkeep/error.hpp"
#include "value/views.hpp"

namespace tensorkeep {
namespace {

using namespace std::string_view_literals;

struct Lookalike {
  std::size_t offset;
  std::string_view signature;
  std::string_view explanation;
};

// What turns up under a checkpoint's name.
constexpr auto kLookalikes = std::to_array<Lookalike>({
    {0, "version https://git-lfs",
     "it is a Git LFS pointer, not the file itself. Run `git lfs pull` to fetch the file"},
    {0, "/annex/objects/", "it is a git-annex pointer. Run `git annex get` to fetch the file"},
    {0, "\x1f\x8b", "it is compressed with gzip. Decompress it first"},
    {0, "\x28\xb5\x2f\xfd", "it is compressed with zstd. Decompress it first"},
    {0, "\xfd\x37zXZ", "it is compressed with xz. Decompress it first"},
    {0, "BZh", "it is compressed with bzip2. Decompress it first"},
    {0, "GGUF", "it is a GGUF model, which tensorkeep does not read"},
    {0, "\x89HDF", "it is an HDF5 file, which tensorkeep does not read"},
    {0, "\x93NUMPY", "it is a NumPy array. Open it with numpy.load"},
    {257, "ustar",
     "it is a tar archive. If it holds a checkpoint, unpack it. If it is in the tar format of "
     "torch from before 2017, which is not supported, load it with torch and save it again"},
});

std::string head_of(const Source& source) {
  return source.read_string(0, std::min<std::uint64_t>(source.size(), 512));
}

bool starts_as_zip(std::string_view head) {
  return !head.empty() && zip::kLocalSignature.starts_with(head.substr(0, 4));
}

bool declares_protocol(std::string_view head) {
  return head.starts_with(static_cast<char>(Op::Proto)) &&
         (head.size() == 1 || (head[1] >= 2 && head[1] <= kHighestPickleProtocol));
}

std::optional<std::string_view> explain_lookalike(std::string_view head) {
  if (head.empty()) return "the file is empty. The save or download that made it did not finish";
  for (const auto& [offset, signature, explanation] : kLookalikes) {
    if (head.size() > offset && head.substr(offset).starts_with(signature)) return explanation;
  }
  const std::size_t first = head.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  if (first != std::string_view::npos && head[first] == '<') {
    return "it is an HTML or XML page, probably the error or login page of a failed download. "
           "Download it again";
  }
  if (is_index_start(head)) return "it is JSON. If it is an index of shards, open it by its path";
  if (head.find_first_not_of('\0') == std::string_view::npos) {
    return "it starts with zeros alone. The save or download that made it did not finish";
  }
  return std::nullopt;
}

}  // namespace

std::string_view name_of(Format format) {
  constexpr std::array kNames{"torch zip",   "torch legacy", "TorchScript",           "pickle",
                              "safetensors", "store step",   "distributed checkpoint"};
  return kNames[static_cast<std::size_t>(format)];
}

Format format_for(const std::filesystem::path& path) {
  return path.string().ends_with(".safetensors") ? Format::Safetensors : Format::TorchZip;
}

File read_file(const SourcePtr& source, bool verify) {
  const std::string head = head_of(*source);
  // First, because its length field can spell the start of any other format.
  if (safetensors::is_start(head)) return read_safetensors(source, verify);
  if (starts_as_zip(head)) return read_torch_zip(source, verify);
  if (declares_protocol(head) || has_legacy_magic(*source)) return read_pickle_stream(source);
  if (const auto explanation = explain_lookalike(head))
    throw FormatError(std::string(*explanation));

  // A pickle of protocol 0 or 1 has no signature, so the only test is to parse it.
  try {
    return read_pickle_stream(source);
  } catch (const Error&) {
    throw FormatError(fmt::format(
        "it is not a checkpoint: it is not a torch file, safetensors or a pickle, "
        "and starts with the bytes {:02x}",
        fmt::join(std::as_bytes(std::span(head).first(std::min<std::size_t>(head.size(), 8))),
                  " ")));
  }
}

bool starts_as_save(const Source& source) {
  const std::string head = head_of(source);
  return safetensors::is_start(head) || starts_as_zip(head) || declares_protocol(head) ||
         has_legacy_magic(source);
}

bool is_torch_file_or_safetensors(const Source& source) {
  const std::string head = head_of(source);
  // torch writes data.pkl first, and TorchScript its data/ folder.
  const bool is_torch_zip = starts_as_zip(head) && (head.find("/data.pkl") != std::string::npos ||
                                                    head.find("/data/0") != std::string::npos);
  return is_torch_zip || safetensors::is_start(head) || has_legacy_magic(source);
}

bool is_index(const Source& source) { return is_index_start(head_of(source)); }

NamedStorage stray_bytes(std::uint64_t count, std::string_view where) {
  const std::string cause =
      fmt::format("it has {} {} that no save wrote", count_of(count, "byte"), where);
  return {"", deferred_check([cause] { throw CorruptError(cause); })};
}

File read_whole_file(const SourcePtr& source, bool verify) {
  File file = read_file(source, verify);
  if (file.size == source->size()) return file;
  const SourcePtr rest = skip_bytes(source, file.size);
  if (starts_as_save(*rest) || zip::ends_as_zip(*rest)) {
    throw FormatError(
        "it holds several saves, one after another. Open it, and call tk.load on the open file "
        "once for each");
  }
  file.unused.push_back(stray_bytes(rest->size(), "at its end"));
  return file;
}

File read_file_in(const Directory& folder, const SourcePtr& source, bool verify) {
  return is_index(*source) ? read_sharded(*source, folder, verify)
                           : read_whole_file(source, verify);
}

File read_folder(const Directory& folder, bool verify) {
  const std::vector<std::string> names = folder.list();
  if (std::ranges::any_of(names, dcp::is_own_file)) return dcp::read_merged(folder, verify);
  const std::optional<std::string> name = find_model_file(names);
  if (!name)
    throw PathError("it is a folder, with no model, index of shards or store", folder.location(),
                    std::errc::is_a_directory);
  return read_file_in(folder, folder.open(*name), verify);
}

File read_path(const std::filesystem::path& path, bool verify) {
  if (std::filesystem::is_directory(path)) return read_folder(*local_directory(path), verify);
  return read_file_in(*local_directory(path.parent_path()), open_source(path), verify);
}

void write_file(Node& root, Format format, const SinkOpener& open, const Metadata& metadata) {
  format == Format::Safetensors ? write_safetensors(root, metadata, open)
                                : write_torch_zip(root, metadata, open);
}

}  // namespace tensorkeep
