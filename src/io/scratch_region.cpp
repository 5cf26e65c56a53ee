#include "io/scratch_region.hpp"

#include <unistd.h>

#include <mutex>
#include <utility>

#include "io/posix/files.hpp"
#include "io/posix/syscall.hpp"

namespace tensorkeep {
namespace {

namespace fs = std::filesystem;

class ScratchCopy final : public Source {
 public:
  explicit ScratchCopy(std::uint64_t size) : region_(size), size_(size) {}

  const ScratchRegion& region() const { return region_; }
  std::uint64_t size() const override { return size_; }
  Access access() const override { return Access::Latent; }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    return region_.read(offset, out);
  }

  ScratchRegion region_;
  std::uint64_t size_;
};

}  // namespace

struct ScratchRegion::Shared {
  platform::Descriptor file = create_scratch_file();
  fs::path folder = fs::temp_directory_path();
  pid_t owner = ::getpid();
  std::uint64_t end = 0;
};

ScratchRegion::ScratchRegion(std::uint64_t size)
    : size_(size + -size % platform::kDirectAlignment) {
  static std::mutex mutex;
  static std::weak_ptr<Shared> current;
  const std::scoped_lock lock(mutex);
  shared_ = current.lock();
  if (!shared_ || !is_ours()) current = shared_ = std::make_shared<Shared>();
  start_ = std::exchange(shared_->end, shared_->end + size_);
}

ScratchRegion::~ScratchRegion() {
  if (is_ours()) platform::punch_hole(shared_->file, start_, size_);
}

bool ScratchRegion::is_ours() const { return shared_->owner == ::getpid(); }

std::size_t ScratchRegion::read(std::uint64_t offset, std::span<std::byte> out) const {
  return read_at(shared_->file, start_ + offset, out, shared_->folder);
}

bool ScratchRegion::write(std::uint64_t offset, std::span<const std::byte> bytes) const {
  constexpr std::uint64_t kAmpleRoom = std::uint64_t{2} << 30;
  try {
    const fs::space_info space = fs::space(shared_->folder);
    if (space.available < std::min<std::uint64_t>(kAmpleRoom, space.capacity / 5)) return false;
    write_all_at(shared_->file, start_ + offset, bytes, shared_->folder);
    return true;
  } catch (const fs::filesystem_error&) {
    return false;
  }
}

SourcePtr scratch_copy(std::string_view bytes) {
  try {
    const auto copy = std::make_shared<ScratchCopy>(bytes.size());
    return copy->region().write(0, std::as_bytes(std::span(bytes))) ? copy : nullptr;
  } catch (const fs::filesystem_error&) {
    return nullptr;
  }
}

}  // namespace tensorkeep
