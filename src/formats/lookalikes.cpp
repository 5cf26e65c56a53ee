#include "formats/lookalikes.hpp"

#include <array>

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
    {0, "GGUF", "it is a GGUF model, which tensorkeep does not read"},
    {0, "\x89HDF", "it is an HDF5 file, which tensorkeep does not read"},
    {0, "\x93NUMPY", "it is a NumPy array", "Open it with numpy.load"},
    {257, "ustar", "it is a tar archive",
     "If it holds a checkpoint, unpack it. If it is in the tar format of torch from before 2017, "
     "which is not supported, load it with torch and save it again"},
});

/// After any white space or byte order mark.
bool starts_with_letter(std::string_view head, char letter) {
  const std::size_t first = head.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  return first != std::string_view::npos && head[first] == letter;
}

}  // namespace

bool starts_as_json(std::string_view head) {
  return starts_with_letter(head, '{') && head.find('\0') == std::string_view::npos;
}

void refuse_lookalike(std::string_view head) {
  constexpr const char* kUnfinished = "The save or download that made it did not finish";
  if (head.empty()) throw FormatError("the file is empty", kUnfinished);
  for (const auto& [offset, signature, cause, advice] : kLookalikes) {
    if (head.size() > offset && head.substr(offset).starts_with(signature))
      throw FormatError(cause, advice);
  }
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
