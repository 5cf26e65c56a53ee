#include "formats/registry.hpp"

#include <charconv>

#include "api/locator.hpp"
#include "base/context.hpp"
#include "base/text.hpp"
#include "tensorkeep/store.hpp"
#include "value/walk.hpp"

namespace tensorkeep {

namespace fs = std::filesystem;

std::optional<StoreLocator> locate_store(const fs::path& path) {
  if (Store::exists(path)) return StoreLocator{path, std::nullopt};
  const std::string& text = path.native();
  const std::size_t at = text.rfind('@');
  if (at == std::string::npos || !Store::exists(text.substr(0, at)) || fs::exists(path))
    return std::nullopt;
  std::int64_t step = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data() + at + 1, end, step);
  if (parsed.ec != std::errc() || parsed.ptr != end) return std::nullopt;
  return StoreLocator{text.substr(0, at), step};
}

File open_unlabelled(const fs::path& path, bool verify) {
  const std::optional<StoreLocator> located = locate_store(path);
  return located ? Store(located->folder).load(located->step) : read_path(path, verify);
}

File open(const fs::path& path, bool verify) {
  return with_context([&] { return printable(path.string()); },
                      [&] { return open_unlabelled(path, verify); });
}

void save(const Graph& graph, const fs::path& path, const Metadata& metadata) {
  // Writing compacts the tensors, which the caller's must not notice.
  Graph copy;
  Node& root = checked_copy(graph, copy);
  with_context(
      [&] { return printable(path.string()); },
      [&] { write_file(root, format_for(path), [&] { return open_sink(path); }, metadata); });
}

}  // namespace tensorkeep
