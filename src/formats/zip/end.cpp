#include "formats/zip/end.hpp"

#include <algorithm>
#include <optional>

#include <fmt/format.h>

#include "base/little_endian.hpp"
#include "formats/zip/layout.hpp"

namespace tensorkeep::zip {
namespace {

/// A zip, and where in the source it starts. Its offsets count from there.
struct Located {
  End end;
  std::uint64_t start;
};

/// `tail` lies at `offset` in the source, and has the end record at `at`.
Located parse_end(std::string_view tail, std::uint64_t offset, std::size_t at) {
  End end{get<std::uint16_t>(tail, at + 10), get<std::uint32_t>(tail, at + 12),
          get<std::uint32_t>(tail, at + 16)};
  const std::uint64_t last =
      offset + std::min(tail.size(), at + kEndBytes + get<std::uint16_t>(tail, at + 20));
  if (at >= kLocatorBytes && tail.substr(at - kLocatorBytes).starts_with(kLocatorSignature)) {
    if (at < kLocatorBytes + kEnd64Bytes)
      refuse_directory("its zip64 record lies outside the file");
    at -= kLocatorBytes + kEnd64Bytes;
    if (!tail.substr(at).starts_with(kEnd64Signature))
      refuse_directory("its zip64 record is missing");
    end = {get<std::uint64_t>(tail, at + 32), get<std::uint64_t>(tail, at + 40),
           get<std::uint64_t>(tail, at + 48)};
  }
  const std::uint64_t directory_end = offset + at;
  if (end.directory_size > directory_end ||
      end.directory_offset > directory_end - end.directory_size) {
    refuse_directory("it lies outside the file, so bytes are missing from the middle");
  }
  const std::uint64_t start = directory_end - end.directory_size - end.directory_offset;
  end.zip_size = last - start;
  return {end, start};
}

/// The last zip in the first `size` bytes.
std::optional<Located> find_last(const Source& source, std::uint64_t size) {
  constexpr std::size_t kAllEndBytes = kEnd64Bytes + kLocatorBytes + kEndBytes;
  // The end record is last but for a comment. Most files have none, so a short read comes first.
  for (const std::uint64_t reach : {std::size_t{0}, std::size_t{0xFFFF}}) {
    const std::uint64_t count = std::min(size, kAllEndBytes + reach);
    if (count < kEndBytes) break;
    const std::string tail = source.read_string(size - count, count);
    const std::size_t at = tail.rfind(kEndSignature, count - kEndBytes);
    if (at != std::string::npos && (reach > 0 || at == count - kEndBytes))
      return parse_end(tail, size - count, at);
  }
  return std::nullopt;
}

}  // namespace

// Only its end says how long a zip is, so the way to the first is back from the last.
End find_end(const Source& source) {
  std::optional<Located> zip = find_last(source, source.size());
  if (!zip) {
    throw CorruptError(fmt::format("the file is truncated: it starts as a zip, but its {} bytes do "
                                   "not end with a zip's directory",
                                   source.size()),
                       Remedy::Action::Salvage);
  }
  while (zip->start > 0) {
    const std::uint64_t start = zip->start;
    zip = find_last(source, start);
    if (!zip) {
      refuse_directory(
          fmt::format("it describes a zip that starts at byte {}, and what comes before that is "
                      "truncated or is no zip",
                      start));
    }
  }
  return zip->end;
}

bool ends_as_zip(const Source& source) {
  return source.size() >= kEndBytes &&
         source.read_string(source.size() - kEndBytes, kEndSignature.size()) == kEndSignature;
}

void refuse_directory(std::string_view why) {
  throw CorruptError(fmt::format("the zip's directory is damaged: {}", why),
                     Remedy::Action::Salvage);
}

}  // namespace tensorkeep::zip
