#include "formats/registry.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "formats/lookalikes.hpp"
#include "formats/numpy/numpy.hpp"
#include "formats/safetensors/header.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/torch/files.hpp"
#include "formats/zip/end.hpp"
#include "formats/zipped.hpp"
#include "tensorkeep/text.hpp"
#include "value/views.hpp"

namespace tensorkeep {
namespace {

struct Registration {
  Format format;
  bool (*has_signature)(std::string_view head);
  /// Whether the head rules out that it is anything but a checkpoint. Null if no head can.
  bool (*is_checkpoint)(std::string_view head);
  File (*read)(const SourcePtr& source, const ReadOptions& options);
  /// Null if it is only read.
  void (*write)(Node& root, const Metadata& metadata, const SinkOpener& open) = nullptr;
  /// Of the names that are written in this format unless another is asked for.
  std::string_view suffix{};
};

// The first whose signature fits is used. Safetensors comes first, because its length field can
// spell the start of any other format.
constexpr auto kFormats = std::to_array<Registration>({
    {Format::Safetensors, safetensors::is_start, safetensors::is_start, read_safetensors,
     write_safetensors, ".safetensors"},
    {Format::TorchZip, starts_as_zip, starts_as_torch_zip, read_zipped, write_torch_zip},
    {Format::TorchLegacy, has_legacy_magic, has_legacy_magic, read_pickle_stream, write_legacy},
    {Format::Numpy, starts_as_npy, nullptr, read_npy},
    {Format::Pickle, declares_pickle_protocol, nullptr, read_pickle_stream},
});

const Registration* recognise(std::string_view head) {
  const auto* found = std::ranges::find_if(
      kFormats, [&](const Registration& format) { return format.has_signature(head); });
  return found == kFormats.end() ? nullptr : found;
}

// A pickle of protocol 0 or 1 has no signature, so the only test is to parse it.
File read_unsigned_pickle(const SourcePtr& source, std::string_view head) {
  try {
    return read_pickle_stream(source, {});
  } catch (const Error&) {
    const std::string_view first = head.substr(0, 8);
    throw FormatError(
        fmt::format("it is not a checkpoint: it is not a torch file, safetensors or a pickle, and "
                    "starts with the bytes {:02x}",
                    fmt::join(std::vector<std::uint8_t>(first.begin(), first.end()), " ")));
  }
}

}  // namespace

std::string_view name_of(Format format) {
  constexpr std::array kNames{
      "torch zip",  "torch legacy",           "TorchScript",      "pickle", "safetensors",
      "store step", "distributed checkpoint", "exported program", "NumPy",  "archive"};
  return kNames[static_cast<std::size_t>(format)];
}

Format format_for(std::string_view name) {
  for (const Registration& format : kFormats) {
    if (!format.suffix.empty() && name.ends_with(format.suffix)) return format.format;
  }
  return Format::TorchZip;
}

std::string head_of(const Source& source) {
  return source.read_string(0, std::min<std::uint64_t>(source.size(), 512));
}

bool starts_as_save(std::string_view head) { return recognise(head) != nullptr; }

bool starts_as_checkpoint(std::string_view head) {
  const Registration* format = recognise(head);
  return format && format->is_checkpoint && format->is_checkpoint(head);
}

File read_file(const SourcePtr& source, const ReadOptions& options) {
  const std::string head = head_of(*source);
  const Registration* format = recognise(head);
  if (!format) refuse_lookalike(head);
  File file = format ? format->read(source, options) : read_unsigned_pickle(source, head);
  file.version = source->version();
  return file;
}

File read_whole_file(const SourcePtr& source, const ReadOptions& options) {
  File file = read_file(source, options);
  if (file.size >= source->size() || options.salvage) return file;
  const SourcePtr rest = skip_bytes(source, file.size);
  if (starts_as_save(head_of(*rest)) || zip::ends_as_zip(*rest)) {
    throw FormatError("it holds several saves, one after another", Remedy::Action::ReadEachSave);
  }
  file.unused.push_back(stray_bytes(rest->size(), "at its end"));
  return file;
}

void write_file(Node& root, Format format, const SinkOpener& open, const Metadata& metadata) {
  const auto* found = std::ranges::find(kFormats, format, &Registration::format);
  if (found == kFormats.end() || !found->write) {
    throw std::invalid_argument(fmt::format("a {} cannot be written", name_of(format)));
  }
  found->write(root, metadata, open);
}

Tensor tensor_of_unknown_dtype(Graph& graph, std::string_view dtype, Shape shape,
                               StoragePtr bytes) {
  constexpr std::size_t kLongestName = 64;
  Tensor tensor{.layout = Layout::Unknown,
                .dtype = DType::UInt8,
                .shape = std::move(shape),
                .parts = {{"dtype", graph.text(dtype.substr(0, kLongestName))}}};
  if (!bytes) return tensor;
  tensor.parts.emplace_back("bytes",
                            graph.add(Tensor{.dtype = DType::UInt8,
                                             .shape = {static_cast<std::int64_t>(bytes->size())},
                                             .strides = {1},
                                             .storage = std::move(bytes)}));
  return tensor;
}

NamedStorage stray_bytes(std::uint64_t count, std::string_view where) {
  const std::string cause =
      fmt::format("it has {} {} that no save wrote", count_of(count, "byte"), where);
  return {"", deferred_check([cause] { throw CorruptError(cause); })};
}

}  // namespace tensorkeep
