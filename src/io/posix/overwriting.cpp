#include "io/posix/overwriting.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>

#include "tensorkeep/error.hpp"

namespace tensorkeep {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::pair<dev_t, ino_t>, std::set<FileUse*>> uses;
};

// It is never destroyed, because tensors may be freed late in an exit.
Registry& registry() {
  static Registry* const kRegistry = [] {
    const auto unlock = [] { registry().mutex.unlock(); };
    ::pthread_atfork([] { registry().mutex.lock(); }, unlock, unlock);
    return new Registry;
  }();
  return *kRegistry;
}

std::mutex handlers_mutex;
std::atomic<int> pending_signal = 0;

}  // namespace

FileUse::FileUse(const struct stat& file, Kind kind)
    : file_(file.st_dev, file.st_ino), kind_(kind) {
  const std::scoped_lock lock(registry().mutex);
  registry().uses[file_].insert(this);
}

FileUse::~FileUse() {
  const std::scoped_lock lock(registry().mutex);
  const auto entry = registry().uses.find(file_);
  entry->second.erase(this);
  if (entry->second.empty()) registry().uses.erase(entry);
}

void FileUse::require_unchanged() const {
  if (is_overwritten_) throw CorruptError("it was overwritten while it was open", "Open it again");
}

Overwriting::Overwriting(const struct stat& file, const std::filesystem::path& path)
    : only_one_(handlers_mutex) {
  const std::scoped_lock lock(registry().mutex);
  if (const auto entry = registry().uses.find({file.st_dev, file.st_ino});
      entry != registry().uses.end()) {
    if (std::ranges::any_of(entry->second, [](const FileUse* use) {
          return use->kind_ == FileUse::Kind::Tensors;
        })) {
      throw PathError(
          "it can only be overwritten here, which would ruin the tensors that were loaded from it "
          "with mmap. Save to another name, or load it without mmap",
          path, std::errc::text_file_busy);
    }
    for (FileUse* use : entry->second) use->is_overwritten_ = true;
  }
  // A program that has a handler of its own decides for itself.
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    struct sigaction current{};
    ::sigaction(kSignals[i], nullptr, &current);
    is_held_back_[i] = current.sa_handler == SIG_DFL;
    if (is_held_back_[i]) std::signal(kSignals[i], [](int number) { pending_signal = number; });
  }
}

Overwriting::~Overwriting() {
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    if (is_held_back_[i]) std::signal(kSignals[i], SIG_DFL);
  }
  if (const int number = pending_signal.exchange(0)) ::kill(::getpid(), number);
}

}  // namespace tensorkeep
