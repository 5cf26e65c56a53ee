#include "formats/lookalikes.hpp"

#include <array>
#include <cctype>
#include <string>

#include "tensorkeep/error.hpp"

namespace tensorkeep {
namespace {

struct Lookalike {
  std::size_t offset;
  std::string_view signature;
  const char* cause;
  const char* advice = "";
};

constexpr const char* kDecompress = "Decompress it first";

constexpr auto kLookalikes = std::to_array<Lookalike>({
    {0, "version https://git-lfs", "it is a Git LFS pointer, not the file itself",
     "Run `git lfs pull` to fetch the file"},
    {0, "/annex/objects/", "it is a git-annex pointer", "Run `git annex get` to fetch the file"},
    {0, "\x1f\x8b", "it is compressed with gzip", kDecompress},
    {0, "\x28\xb5\x2f\xfd", "it is compressed with zstd", kDecompress},
    {0, "\xfd\x37zXZ", "it is compressed with xz", kDecompress},
    {0, "BZh", "it is compressed with bzip2", kDecompress},
});

// Whole files of other kinds, which are no sign of damage under any name.
constexpr auto kOtherFormats = std::to_array<Lookalike>({
    {0, "GGUF", "a GGUF model"},
    {0, "lmgg", "a GGML model"},
    {0, "tjgg", "a GGML model"},
    {0, "\x89HDF", "an HDF5 file"},
    {0, "MATLAB ", "a MATLAB file"},
    {0, "ARROW1", "an Arrow table"},
    {0, std::string_view("\x5d\0\0", 3), "an LZMA stream, such as a compressed joblib file"},
    {0, "PAR1", "a Parquet table"},
    {0, "7z\xbc\xaf", "a 7z archive"},
    {0, "Rar!", "a RAR archive"},
    {4, "TFL3", "a TensorFlow Lite model"},
    {4, "ET12", "an ExecuTorch program"},
    {0, "ZF0x", "a compressed joblib file"},
    {0, "\x78\x5e", "a zlib stream, such as a compressed joblib file"},
    {0, "\x78\x9c", "a zlib stream, such as a compressed joblib file"},
    {0, "\x78\xda", "a zlib stream, such as a compressed joblib file"},
    {0, "\x04\x22\x4d\x18", "an LZ4 stream, such as a compressed joblib file"},
});

bool matches(std::string_view head, const Lookalike& lookalike) {
  return head.size() > lookalike.offset &&
         head.substr(lookalike.offset).starts_with(lookalike.signature);
}

// Its first fields are the number of its version, and the name of its producer.
bool starts_as_onnx(std::string_view head) {
  return head.size() > 3 && head[0] == '\x08' && head[1] > 0 && head[1] < 32 && head[2] == '\x12';
}

// A map whose first key is short text.
bool starts_as_msgpack(std::string_view head) {
  const auto byte = [&](std::size_t at) { return static_cast<unsigned char>(head[at]); };
  return head.size() > 3 && byte(0) > 0x80 && byte(0) <= 0x8f && byte(1) > 0xa0 &&
         byte(1) <= 0xbf && std::isalnum(byte(2)) != 0;
}

/// After any white space or byte order mark.
bool starts_with_letter(std::string_view head, char letter) {
  const std::size_t first = head.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  return first != std::string_view::npos && head[first] == letter;
}

}  // namespace

bool starts_as_json(std::string_view head) {
  return starts_with_letter(head, '{') && head.find('\0') == std::string_view::npos;
}

const char* other_format(std::string_view head) {
  for (const Lookalike& format : kOtherFormats) {
    if (matches(head, format)) return format.cause;
  }
  if (starts_as_onnx(head)) return "an ONNX model";
  return starts_as_msgpack(head) ? "MessagePack, such as a Flax checkpoint" : nullptr;
}

void refuse_lookalike(std::string_view head) {
  constexpr const char* kUnfinished = "The save or download that made it did not finish";
  if (head.empty()) throw EmptyError("the file is empty", kUnfinished);
  for (const Lookalike& lookalike : kLookalikes) {
    if (matches(head, lookalike)) throw FormatError(lookalike.cause, lookalike.advice);
  }
  if (const char* format = other_format(head))
    throw FormatError(std::string("it is ") + format + ", which tensorkeep does not read");
  if (starts_with_letter(head, '<')) {
    throw FormatError(
        "it is an HTML or XML page, probably the error or login page of a failed download",
        "Download it again");
  }
  if (starts_as_json(head))
    throw FormatError("it is JSON", "If it is an index of shards, open it by its path");
  if (head.find_first_not_of('\0') == std::string_view::npos)
    throw FormatError("it starts with zeros alone", kUnfinished);
}

}  // namespace tensorkeep
