#include "store/step_reader.hpp"

#include <utility>

#include <fmt/format.h>

#include "store/check.hpp"
#include "store/chunked.hpp"
#include "store/open_part.hpp"
#include "store/version1/steps.hpp"
#include "tensorkeep/context.hpp"

namespace tensorkeep::store {
namespace {

/// One save of a step, as the store changes around it.
class ReadStep {
 public:
  ReadStep(FolderPtr folder, IndexPtr index, const Step& step)
      : folder_(std::move(folder)), index_(std::move(index)), step_(step) {}

  const Folder& folder() const { return *folder_; }
  const IndexPtr& index() const { return index_; }
  const Step& step() const { return step_; }

  /// Throws if the step is no longer in it.
  IndexPtr newest_index() const {
    IndexPtr index = folder_->read();
    const Step* now = index->find(step_);
    if (!now || now->version1.has_value() != step_.version1.has_value())
      throw Removed(folder_->label_of(step_.number));
    return index;
  }

  /// Says which step to fall back on. That takes a search, so it is done once.
  [[noreturn]] void report(const CorruptError& error) const {
    const std::scoped_lock lock(mutex_);
    if (advice_.empty()) {
      const std::optional<std::int64_t> good = newest_good_step(*folder_, step_.number);
      advice_ =
          good ? fmt::format("The newest good step is {}", *good) : "The store has no good step";
    }
    CorruptError reported(error.description(), advice_);
    reported.add_outer_place(fmt::format("step {}", step_.number));
    throw CorruptError(reported);
  }

 private:
  FolderPtr folder_;
  IndexPtr index_;
  const Step& step_;
  mutable std::mutex mutex_;
  mutable std::string advice_;
};

using ReadStepPtr = std::shared_ptr<const ReadStep>;

/// In a bucket, and on some network file systems, a file that is removed or repaired fails its
/// readers. This opens the part again, where the newest index has it.
class FollowedPart {
 public:
  FollowedPart(ReadStepPtr step, std::string name)
      : step_(std::move(step)), name_(std::move(name)) {
    part_ = open(step_->index());
  }

  std::shared_ptr<const OpenPart> current() {
    const std::scoped_lock lock(mutex_);
    return part_;
  }

  void decode(std::size_t key, std::size_t index, std::span<std::byte> out) {
    for (bool is_reopened = false;;) {
      const std::shared_ptr<const OpenPart> part = current();
      try {
        return part->decode(key, index, out);
      } catch (const CorruptError& error) {
        if (!reopen(part) && std::exchange(is_reopened, true)) step_->report(error);
      } catch (const std::filesystem::filesystem_error&) {
        if (!reopen(part) && std::exchange(is_reopened, true)) throw;
      }
    }
  }

 private:
  const Part& part_in(const Index& index) const {
    const Part* part = index.find(step_->step())->part(name_);
    if (!part) throw CorruptError("it lacks the part " + in_quotes(name_));
    return *part;
  }

  std::shared_ptr<const OpenPart> open(IndexPtr index) const {
    for (;;) {
      const PackId tried = part_in(*index).pack;
      try {
        return std::make_shared<OpenPart>(step_->folder(), *index, part_in(*index));
      } catch (const CorruptError& error) {
        index = step_->newest_index();
        if (part_in(*index).pack == tried) step_->report(error);
      } catch (const std::filesystem::filesystem_error&) {
        index = step_->newest_index();
        if (part_in(*index).pack == tried) throw;
      }
    }
  }

  /// Returns whether it has moved.
  bool reopen(const std::shared_ptr<const OpenPart>& failed) {
    const std::scoped_lock lock(mutex_);
    if (part_ == failed) {
      const std::shared_ptr<const OpenPart> part = open(step_->newest_index());
      const auto size_of = &StoredStorage::size;
      const auto exact_of = &StoredStorage::rounding_of;
      if (!std::ranges::equal(part->storages(), part_->storages(), {}, size_of, size_of) ||
          !std::ranges::equal(part->storages(), part_->storages(), {}, exact_of, exact_of))
        throw Removed(step_->folder().label_of(step_->step().number));
      part_ = part;
    }
    return part_->id() != failed->id();
  }

  ReadStepPtr step_;
  std::string name_;
  std::mutex mutex_;
  std::shared_ptr<const OpenPart> part_;
};

File load_part(const ReadStepPtr& step, const std::string& name) {
  const auto followed = std::make_shared<FollowedPart>(step, name);
  const std::shared_ptr<const OpenPart> part = followed->current();
  File file = parse_value(
      std::make_shared<Chunked>(Chunked{{part->storages().begin(), part->storages().end()},
                                        part->access(),
                                        std::bind_front(&FollowedPart::decode, followed)}));
  file.size = step->step().part(name)->read_bytes;
  return file;
}

File load_version1(const ReadStepPtr& step) {
  const auto reporting = [step](const auto& action) {
    try {
      return action();
    } catch (const CorruptError& error) {
      step->newest_index();
      step->report(error);
    }
  };
  const Folder& folder = step->folder();
  const version1::OpenStep opened =
      reporting([&] { return version1::open_step(folder.steps(), *folder.packs(), step->step()); });
  Chunked chunked = opened.value;
  chunked.decode = [reporting, decode = opened.value.decode](auto... arguments) {
    reporting([&] { decode(arguments...); });
  };
  File file = parse_value(std::make_shared<Chunked>(std::move(chunked)));
  file.size = opened.stored_bytes;
  return file;
}

dcp::Checkpoint as_distributed(const ReadStepPtr& step) {
  if (!step->step().part(dcp::kCatalogName)) {
    throw FormatError(fmt::format("step {} is not a distributed checkpoint", step->step().number),
                      "Load it with the store's own load");
  }
  const File file = load_part(step, dcp::kCatalogName);
  const auto* text = file.root().as<Tensor>();
  if (!text || !text->storage) throw CorruptError("its catalog is malformed");
  dcp::Catalog catalog = dcp::read_catalog(*storage_source(text->storage), true);
  if (catalog.is_stock) throw CorruptError("its catalog is malformed");
  // The catalogs of two steps are often the same.
  catalog.checksum ^= static_cast<std::uint32_t>(step->step().id);
  return {.catalog = std::move(catalog), .open_value = std::bind_front(load_part, step)};
}

/// If the step is replaced meanwhile, or the latest is pruned, it takes the new one.
template <class Open>
auto open_newest(const FolderPtr& folder, std::optional<std::int64_t> number, const Open& open) {
  for (;;) {
    const IndexPtr index = folder->read();
    try {
      return open(std::make_shared<ReadStep>(folder, index, require_step(*folder, *index, number)));
    } catch (const Removed&) {
      continue;
    }
  }
}

}  // namespace

File load_step(const FolderPtr& folder, std::optional<std::int64_t> number) {
  return open_newest(folder, number, [](const ReadStepPtr& read) {
    const Step& step = read->step();
    File file = step.version1   ? load_version1(read)
                : step.part("") ? load_part(read, "")
                                : dcp::merge(as_distributed(read), true);
    file.format = Format::Store;
    file.version = fmt::format("{}-{:x}", step.number, step.id);
    file.step = step.number;
    return file;
  });
}

dcp::Checkpoint open_distributed(const FolderPtr& folder, std::optional<std::int64_t> number) {
  return open_newest(folder, number, as_distributed);
}

}  // namespace tensorkeep::store
