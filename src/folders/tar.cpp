#include <algorithm>
#include <charconv>

#include "base/limits.hpp"
#include "folders/archive.hpp"
#include "io/parallel.hpp"
#include "io/source_storage.hpp"

// A tar is blocks of 512 bytes: for each entry a header and then its content. A name or a size that
// a header has no room for comes in an entry of its own before it.

namespace tensorkeep {
namespace {

constexpr std::size_t kBlock = 512;

[[noreturn]] void damaged() {
  throw CorruptError("a header of its tar archive is damaged", "Restore the file from a copy");
}

std::string up_to_null(std::string_view field) {
  return std::string(field.substr(0, field.find('\0')));
}

std::uint64_t number_in(std::string_view digits, int base) {
  digits.remove_prefix(std::min(digits.find_first_not_of(' '), digits.size()));
  std::uint64_t number = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), number, base).ec != std::errc())
    damaged();
  return number;
}

/// In octal, or if its first bit is set, in big-endian binary.
std::uint64_t size_in(std::string_view field) {
  if ((field.front() & 0x80) == 0) return number_in(field, 8);
  std::uint64_t size = 0;
  for (const unsigned char byte : field.substr(4)) size = size << 8 | byte;
  return size;
}

void check_sum(std::string header) {
  const std::uint64_t expected = number_in(std::string_view(header).substr(148, 8), 8);
  header.replace(148, 8, 8, ' ');
  std::uint64_t sum = 0;
  for (const unsigned char byte : header) sum += byte;
  if (sum != expected) damaged();
}

/// What earlier entries have said about the next.
struct Overrides {
  std::optional<std::string> name;
  std::optional<std::uint64_t> size;

  /// Lines of "LENGTH key=value".
  void read_pax(std::string_view text) {
    while (!text.empty()) {
      const std::uint64_t length = number_in(text, 10);
      const std::size_t start = text.find(' ') + 1;
      if (length > text.size() || start == 0 || start >= length) damaged();
      const std::string_view line = text.substr(start, length - start - 1);
      if (line.starts_with("path=")) name = line.substr(5);
      if (line.starts_with("size=")) size = number_in(line.substr(5), 10);
      if (line.starts_with("GNU.sparse.")) refuse_sparse();
      text.remove_prefix(length);
    }
  }

  [[noreturn]] static void refuse_sparse() {
    throw FormatError("it is a tar archive with sparse files", "Unpack it");
  }
};

std::string name_in(std::string_view header) {
  const bool is_posix = header[262] == '\0';
  const std::string folder = is_posix ? up_to_null(header.substr(345, 155)) : "";
  return folder + (folder.empty() ? "" : "/") + up_to_null(header.substr(0, 100));
}

}  // namespace

bool starts_as_tar(std::string_view head) {
  return head.size() >= kBlock && head.substr(257).starts_with("ustar");
}

ArchiveMembers list_tar(const SourcePtr& source) {
  ArchiveMembers members;
  Overrides next;
  for (std::uint64_t offset = 0;;) {
    InterruptScope::poll();
    const std::string header = source->read_string(offset, kBlock);
    if (header.find_first_not_of('\0') == std::string::npos) return members;
    check_sum(header);
    const char kind = header[156];
    const bool describes_next = kind == 'x' || kind == 'L';
    std::uint64_t size = size_in(std::string_view(header).substr(124, 12));
    if (!describes_next) size = next.size.value_or(size);
    const std::uint64_t begin = offset + kBlock;
    source->require(begin, size);
    offset = begin + (size + kBlock - 1) / kBlock * kBlock;

    if (describes_next && size > limits::kHeaderBytes) damaged();
    if (kind == 'x') next.read_pax(source->read_string(begin, size));
    if (kind == 'L') next.name = up_to_null(source->read_string(begin, size));
    if (kind == 'S') Overrides::refuse_sparse();
    if (kind == '0' || kind == '\0') {
      const auto content = [=] { return range_of(source, begin, size); };
      members[next.name.value_or(name_in(header))] = {
          size, [=] { return storage_source(content()); }, content};
    }
    if (!describes_next) next = {};
  }
}

}  // namespace tensorkeep
