#include "io/fetch_once.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "io/forwarding_directory.hpp"
#include "io/scratch_region.hpp"

namespace tensorkeep {
namespace {

class KeepingSource final : public Source {
 public:
  explicit KeepingSource(SourcePtr source) : source_(std::move(source)), copy_(source_->size()) {}

  std::uint64_t size() const override { return source_->size(); }
  Access access() const override { return source_->access(); }
  bool is_remote() const override { return true; }
  std::string version() const override { return source_->version(); }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    if (const std::uint64_t kept = kept_from(offset); kept > 0 && copy_.is_ours())
      return copy_.read(offset, out.first(std::min<std::uint64_t>(out.size(), kept)));
    source_->read(offset, out);
    if (copy_.is_ours() && copy_.write(offset, out)) note_kept(offset, offset + out.size());
    return out.size();
  }

  std::uint64_t kept_from(std::uint64_t offset) const {
    const std::scoped_lock lock(mutex_);
    const auto range = starts_by_end_.upper_bound(offset);
    return range != starts_by_end_.end() && range->second <= offset ? range->first - offset : 0;
  }

  void note_kept(std::uint64_t start, std::uint64_t end) const {
    const std::scoped_lock lock(mutex_);
    auto range = starts_by_end_.lower_bound(start);
    for (; range != starts_by_end_.end() && range->second <= end;
         range = starts_by_end_.erase(range)) {
      start = std::min(start, range->second);
      end = std::max(end, range->first);
    }
    starts_by_end_[end] = start;
  }

  SourcePtr source_;
  ScratchRegion copy_;
  mutable std::mutex mutex_;
  mutable std::map<std::uint64_t, std::uint64_t> starts_by_end_;  ///< No two ranges touch.
};

SourcePtr keeping(const SourcePtr& source) {
  try {
    return source->is_remote() ? std::make_shared<KeepingSource>(source) : source;
  } catch (const std::filesystem::filesystem_error&) {
    return source;  // There is no folder for temporary files.
  }
}

class KeepingDirectory final : public ForwardingDirectory {
 public:
  using ForwardingDirectory::ForwardingDirectory;

  DirectoryPtr subfolder(const std::string& name) const override {
    return fetching_once(inner().subfolder(name));
  }
  SourcePtr open(const std::string& name) const override { return keeping(inner().open(name)); }
  SourcePtr open_any(const std::string& name) const override {
    return keeping(inner().open_any(name));
  }
};

}  // namespace

DirectoryPtr fetching_once(DirectoryPtr folder) {
  return std::make_shared<KeepingDirectory>(std::move(folder));
}

}  // namespace tensorkeep
