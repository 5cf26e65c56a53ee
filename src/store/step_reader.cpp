#include "store/step_reader.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "formats/torch/pickle.hpp"
#include "io/parallel.hpp"
#include "tensorkeep/text.hpp"
#include "value/views.hpp"

namespace tensorkeep::store {
namespace {

/// Says which step to fall back on. That takes a search, so it is done once.
class Fallback {
 public:
  Fallback(Folder folder, StepFile damaged) : folder_(std::move(folder)), damaged_(damaged) {}

  [[noreturn]] void report(const CorruptError& error) {
    const std::scoped_lock lock(mutex_);
    if (advice_.empty()) advice_ = search();
    CorruptError reported(error.description(), advice_);
    reported.add_outer_place(fmt::format("step {}", damaged_.step));
    throw CorruptError(reported);
  }

 private:
  std::string search() const {
    StepChecker checker(folder_);
    std::vector<StepFile> files = folder_.step_files();
    for (; !files.empty(); files.pop_back()) {
      if (files.back() != damaged_ && checker.damage_of(files.back()).empty()) {
        return fmt::format("The newest good step is {}", files.back().step);
      }
    }
    return "The store has no good step";
  }

  Folder folder_;
  StepFile damaged_;
  std::mutex mutex_;
  std::string advice_;
};

class ChunkedStorage final : public Storage {
 public:
  ChunkedStorage(std::shared_ptr<const OpenStep> step, std::size_t key,
                 std::shared_ptr<Fallback> fallback)
      : step_(std::move(step)),
        stored_(step_->manifest.storages[key]),
        fallback_(std::move(fallback)) {}

  std::uint64_t size() const override { return stored_.size; }
  Access access() const override { return step_->packs.access(); }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    while (!out.empty()) {
      const std::size_t index = offset / kChunkSize;
      const std::uint64_t skip = offset % kChunkSize;
      const std::size_t count =
          std::min<std::uint64_t>(out.size(), stored_.chunk_size(index) - skip);
      if (count == stored_.chunk_size(index)) {
        decode(index, out.first(count));
      } else {
        std::copy_n(whole_chunk(index) + skip, count, out.data());
      }
      offset += count;
      out = out.subspan(count);
    }
  }

 private:
  void decode(std::size_t index, std::span<std::byte> out) const {
    try {
      step_->packs.decode(stored_.chunks[index].record, stored_.chunks[index].base, out);
    } catch (const CorruptError& error) {
      if (!fallback_) throw;
      fallback_->report(error);
    }
  }

  // A strided read comes in many small pieces, so each thread keeps its last chunk.
  const std::byte* whole_chunk(std::size_t index) const {
    thread_local std::pair<std::uint64_t, std::size_t> held{0, 0};
    thread_local std::vector<std::byte> bytes;
    if (held != std::pair(id_, index)) {
      held = {0, 0};
      bytes.resize(stored_.chunk_size(index));
      decode(index, bytes);
      held = {id_, index};
    }
    return bytes.data();
  }

  static std::uint64_t next_id() {
    static std::atomic<std::uint64_t> last = 0;
    return ++last;
  }

  std::shared_ptr<const OpenStep> step_;
  const StoredStorage& stored_;
  std::shared_ptr<Fallback> fallback_;
  std::uint64_t id_ = next_id();
};

File parse_step(const std::shared_ptr<const OpenStep>& step,
                const std::shared_ptr<Fallback>& fallback) {
  const std::vector<StoredStorage>& storages = step->manifest.storages;
  const SourcePtr pickle =
      storage_source(std::make_shared<ChunkedStorage>(step, storages.size() - 1, nullptr));
  Cursor input(*pickle);
  File file{.format = Format::Store, .has_checksums = true, .size = step->bytes.size()};
  for (const Location& location : step->manifest.locations()) file.size += location.size;
  const auto open_storage = [&](const std::string& key, std::uint64_t size, auto /*count*/) {
    const std::size_t index = std::strtoull(key.c_str(), nullptr, 10);
    if (key != std::to_string(index) || index >= storages.size() || storages[index].size < size) {
      throw CorruptError("its manifest lacks the storage " + in_quotes(key));
    }
    return slice(std::make_shared<ChunkedStorage>(step, index, fallback), 0, size);
  };
  file.graph.set_root(read_torch_pickle(input, file.graph, {.open_storage = open_storage}));
  return file;
}

}  // namespace

std::optional<OpenStep> open_step(const Folder& folder, const StepFile& file) {
  for (std::optional<std::string> bytes = folder.read(file); bytes;) {
    OpenStep step{*bytes, parse_manifest(*bytes)};
    bool is_whole = true;
    for (const PackId pack : step.manifest.packs()) is_whole &= step.packs.add(folder, pack);
    // Pruning may have moved its data since the manifest was read.
    if (!is_whole) bytes = folder.read(file);
    if (bytes == step.bytes) return step;
  }
  return std::nullopt;
}

File load_step(const Folder& folder, std::optional<std::int64_t> step) {
  for (;;) {
    const std::vector<StepFile> files = folder.step_files();
    const auto file = step ? std::ranges::find(files, *step, &StepFile::step)
                           : files.end() - (files.empty() ? 0 : 1);
    if (file == files.end()) {
      throw PathError(step ? "the store has no such step" : "the store has no steps",
                      folder.label_of(step), std::errc::no_such_file_or_directory);
    }
    const auto fallback = std::make_shared<Fallback>(folder, *file);
    try {
      std::optional<OpenStep> opened = open_step(folder, *file);
      if (!opened) continue;
      File parsed = parse_step(std::make_shared<OpenStep>(std::move(*opened)), fallback);
      // Pruning rewrites a manifest under its old name, and a new save gets another.
      parsed.version = Folder::name_of(*file);
      parsed.step = file->step;
      return parsed;
    } catch (const CorruptError& error) {
      fallback->report(error);
    }
  }
}

std::string StepChecker::damage_of(const StepFile& file) {
  try {
    const std::optional<OpenStep> step = open_step(folder_, file);
    if (!step) return "";
    const std::set<Location> all = step->manifest.locations();
    std::vector<Location> unread;
    std::ranges::copy_if(all, std::back_inserter(unread),
                         [&](const Location& at) { return !verdicts_.contains(at); });
    std::vector<std::string> found(unread.size());
    parallel_for(unread.size(), worker_count(step->packs.access()),
                 [&](std::size_t i, Buffer& /*buffer*/) {
                   try {
                     step->packs.read(unread[i]);
                   } catch (const CorruptError& error) {
                     found[i] = error.description();
                   }
                 });
    for (std::size_t i = 0; i < unread.size(); ++i) verdicts_[unread[i]] = std::move(found[i]);
    const auto damaged =
        std::ranges::find_if(all, [&](const Location& at) { return !verdicts_[at].empty(); });
    return damaged == all.end() ? "" : verdicts_[*damaged];
  } catch (const CorruptError& error) {
    return error.description();
  }
}

}  // namespace tensorkeep::store
