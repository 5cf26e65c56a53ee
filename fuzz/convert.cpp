#include "model/convert.hpp"

#include "inspect/digest.hpp"
#include "report/html.hpp"
#include "report/text.hpp"
#include "support.hpp"

namespace tensorkeep::fuzz {
namespace {

class MemorySink final : public Sink {
 public:
  explicit MemorySink(std::string& bytes) : bytes_(bytes) {}
  bool can_seek() const override { return false; }
  void write(std::uint64_t /*offset*/, std::span<const std::byte> bytes) override {
    bytes_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  void commit() override {}

 private:
  std::string& bytes_;
};

/// Whatever is written must open again, and be intact.
void round_trip(File& file, Format format) {
  std::string bytes;
  if (!attempt([&] {
        write_file(
            file.root(), format, [&] { return std::make_unique<MemorySink>(bytes); },
            file.metadata);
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
  if (!attempt([&] { file = read_file(source_of(input), false); }) || !is_small(file.root()))
    return;
  attempt([&] {
    require(render_tree(outline_of(file.root()), false, {}).find('\x1b') == std::string::npos);
  });
  attempt([&] { require(render_html(file).find("<script") == std::string::npos); });
  attempt([&] { digest(file.root()); });
  round_trip(file, Format::TorchZip);
  attempt(
      [&] { convert(file.graph, {.weights = input.size() % 2 == 0, .dtype = DType::BFloat16}); });
  round_trip(file, Format::Safetensors);
}

}  // namespace tensorkeep::fuzz
