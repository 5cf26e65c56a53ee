#include "tensorkeep/convert.hpp"

#include "inspect/digest.hpp"
#include "report/text.hpp"
#include "support.hpp"
#include "tensorkeep/report.hpp"

namespace tensorkeep::fuzz {
namespace {

/// Whatever is written must open again, and be intact.
void round_trip(File& file, Format format) {
  std::string bytes;
  if (!attempt([&] {
        write_file(file.root(), format, [&] { return memory_sink(bytes); }, file.metadata);
      }))
    return;
  const File copy = read_file(source_of(bytes));
  require(find_damage(copy).empty());
  attempt([&] { render_differences(diff(file.root(), copy.root()), {}); });
}

}  // namespace

// Any file, through what the commands do.
void run(std::string_view input) {
  File file;
  if (!attempt([&] { file = read_file(source_of(input), {.verify = false}); }) ||
      !is_small(file.root()))
    return;
  attempt([&] {
    require(render_tree(outline_of(file.root()), false, {}).find('\x1b') == std::string::npos);
  });
  attempt([&] { require(render_html(file).find("<script") == std::string::npos); });
  attempt([&] { digest(file.root()); });
  round_trip(file, Format::TorchZip);
  round_trip(file, Format::TorchLegacy);
  attempt(
      [&] { convert(file.graph, {.weights = input.size() % 2 == 0, .dtype = DType::BFloat16}); });
  round_trip(file, Format::Safetensors);
}

}  // namespace tensorkeep::fuzz
