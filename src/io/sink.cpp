#include "io/file_plan.hpp"
#include "io/source_storage.hpp"
#include "tensorkeep/io.hpp"

namespace tensorkeep {
namespace {

class MemorySink final : public Sink {
 public:
  explicit MemorySink(std::string& committed) : committed_(committed) {}

  bool can_seek() const override { return false; }
  void reserve(std::uint64_t size) override { written_.reserve(size); }
  void write(std::uint64_t /*offset*/, std::span<const std::byte> bytes) override {
    written_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  void commit() override { committed_ = std::move(written_); }

 private:
  std::string& committed_;
  std::string written_;
};

}  // namespace

std::unique_ptr<Sink> memory_sink(std::string& bytes) {
  return std::make_unique<MemorySink>(bytes);
}

void copy(const SourcePtr& source, Sink& sink) {
  FilePlan plan;
  plan.append_payload(range_of(source, 0, source->size()));
  plan.write(sink);
  sink.commit();
}

void write_whole(Sink& sink, std::string_view bytes) {
  sink.reserve(bytes.size());
  sink.write(0, std::as_bytes(std::span(bytes)));
  sink.commit();
}

}  // namespace tensorkeep
