#include "tensorkeep/progress.hpp"

#include <fmt/format.h>

#include "io/forwarding_directory.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep {
namespace {

using Clock = std::chrono::steady_clock;
using BarPtr = std::shared_ptr<ProgressBar>;

class CountedSource final : public Source {
 public:
  CountedSource(SourcePtr source, BarPtr bar) : source_(std::move(source)), bar_(std::move(bar)) {
    bar_->expect(source_->size());
  }

  std::uint64_t size() const override { return source_->size(); }
  Access access() const override { return source_->access(); }
  bool is_remote() const override { return source_->is_remote(); }
  std::string version() const override { return source_->version(); }
  int descriptor() const override { return source_->descriptor(); }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    source_->read(offset, out);
    bar_->advance(out.size());
    return out.size();
  }

  SourcePtr source_;
  BarPtr bar_;
};

class CountedSink final : public Sink {
 public:
  CountedSink(std::unique_ptr<Sink> sink, BarPtr bar)
      : sink_(std::move(sink)), bar_(std::move(bar)) {}

  bool can_seek() const override { return sink_->can_seek(); }
  void reserve(std::uint64_t size) override {
    bar_->expect(size);
    sink_->reserve(size);
  }
  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    sink_->write(offset, bytes);
    bar_->advance(bytes.size());
  }
  void commit() override { sink_->commit(); }

 private:
  std::unique_ptr<Sink> sink_;
  BarPtr bar_;
};

class CountedDirectory final : public ForwardingDirectory {
 public:
  CountedDirectory(DirectoryPtr folder, BarPtr bar)
      : ForwardingDirectory(std::move(folder)), bar_(std::move(bar)) {}

  DirectoryPtr subfolder(const std::string& name) const override {
    return std::make_shared<CountedDirectory>(inner().subfolder(name), bar_);
  }
  SourcePtr open(const std::string& name) const override {
    return std::make_shared<CountedSource>(inner().open(name), bar_);
  }
  SourcePtr open_any(const std::string& name) const override {
    return std::make_shared<CountedSource>(inner().open_any(name), bar_);
  }
  std::unique_ptr<Sink> create(const std::string& name, Creation creation) const override {
    return std::make_unique<CountedSink>(inner().create(name, creation), bar_);
  }

 private:
  BarPtr bar_;
};

}  // namespace

ProgressBar::ProgressBar(std::function<void(std::string_view)> draw)
    : draw_(std::move(draw)), next_draw_(Clock::now() + std::chrono::milliseconds(500)) {}

void ProgressBar::expect(std::uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  total_ += bytes;
}

void ProgressBar::advance(std::uint64_t bytes) {
  constexpr std::uint64_t kWidth = 30;
  const std::scoped_lock lock(mutex_);
  done_ += bytes;
  if (total_ == 0 || done_ == 0 || Clock::now() < next_draw_) return;
  // Some calls read a file twice.
  const std::uint64_t done = (done_ - 1) % total_ + 1;
  draw_(fmt::format("\r[{:{}}] {} of {}\x1b[K", std::string(done * kWidth / total_, '#'), kWidth,
                    human_bytes(done), human_bytes(total_)));
  is_drawn_ = true;
  next_draw_ = Clock::now() + std::chrono::milliseconds(100);
}

void ProgressBar::finish() {
  const std::scoped_lock lock(mutex_);
  next_draw_ = Clock::time_point::max();
  if (is_drawn_) draw_("\r\x1b[K");
  is_drawn_ = false;
}

Address with_progress(Address address, std::shared_ptr<ProgressBar> bar) {
  address.folder = std::make_shared<CountedDirectory>(std::move(address.folder), std::move(bar));
  return address;
}

}  // namespace tensorkeep
