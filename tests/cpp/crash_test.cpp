// Failed calls, kills and power losses.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <map>
#include <random>

#include "io/posix/platform.hpp"
#include "store/client.hpp"
#include "support.hpp"
#include "system_calls.hpp"
#include "tensorkeep/store.hpp"

namespace tensorkeep::testing {
namespace {

namespace fs = std::filesystem;

class Crash : public InFolder {};

// Part of it never changes, part drifts and part is new each time, so that pruning has to move
// data.
Graph value_at(std::int64_t step) {
  std::string drifting = contents(std::make_shared<PatternStorage>(30'000));
  std::minstd_rand random(step + 1);
  for (char& byte : drifting) byte = static_cast<char>(byte + random() % 32);
  std::string fresh(20'000, '\0');
  for (char& byte : fresh) byte = static_cast<char>(random());
  return dict_of({byte_tensor(std::make_shared<PatternStorage>(9'000)), byte_tensor(own(drifting)),
                  byte_tensor(own(fresh))});
}

bool holds(const File& file, const Graph& expected) {
  return std::ranges::all_of(expected.root()->as<Dict>()->pairs, [&](const auto& pair) {
    return contents(tensor_at(file, pair.first->template as<Text>()->utf8).storage) ==
           contents(pair.second->template as<Tensor>()->storage);
  });
}

/// The store is whole, has the step that was last committed, and can be used without repair.
void expect_sound(const fs::path& folder, std::int64_t committed) {
  const Store store(folder, {.keep_last = 2});
  const std::vector<std::int64_t> steps = store.steps();
  EXPECT_TRUE(committed < 0 || std::ranges::count(steps, committed) == 1) << committed;
  for (const std::int64_t step : steps)
    EXPECT_TRUE(holds(store.load(step), value_at(step))) << step;
  EXPECT_TRUE(store.verify().empty());
}

TEST_F(Crash, EachFailedCallLeavesTheOldFileOrTheNew) {
  const Graph old = value_at(0);
  for (const char* name : {"value.pt", "value.safetensors"}) {
    // Large enough for direct I/O, and too small for it.
    for (const std::size_t size : {33 * kMiB, kMiB}) {
      const Graph fresh = dict_of({byte_tensor(own(std::string(size, 'x')))});
      int failures = 0;
      for (int failing = 0, calls = 1; failing < calls; ++failing) {
        save(old, folder() / name);
        bool was_published = false;
        bool has_failed = false;
        try {
          calls = 0;
          const SystemCallHook hook([&](std::string_view call, int /*descriptor*/) {
            if (calls++ == failing) return EIO;
            was_published |= call == "rename";
            return 0;
          });
          save(fresh, folder() / name);
        } catch (const fs::filesystem_error&) {
          has_failed = true;
          ++failures;
        }
        // A failed direct write is tried again through the cache, and so may not fail the save.
        EXPECT_TRUE(holds(open(folder() / name), was_published ? fresh : old))
            << name << " " << failing;
        EXPECT_TRUE(has_failed || was_published);
        EXPECT_EQ(std::distance(fs::directory_iterator(folder()), {}), 1);
        calls = std::max(calls, has_failed ? failing + 2 : 0);
      }
      EXPECT_GE(failures, 4);
      fs::remove(folder() / name);
    }
  }
}

TEST_F(Crash, EachFailedCallLeavesAStoreSound) {
  int failures = 0;
  for (int failing = 0, calls = 1; failing < calls; ++failing) {
    const fs::path path = folder() / std::to_string(failing);
    Store store(path, {.keep_last = 2});
    for (const int step : {0, 1}) store.save(step, value_at(step));
    calls = 0;
    try {
      const SystemCallHook hook([&](auto, auto) { return calls++ == failing ? ENOSPC : 0; });
      store.save(2, value_at(2));
    } catch (const fs::filesystem_error& error) {
      calls = failing + 2;
      ++failures;
      const bool is_saved = store.steps().back() == 2;
      EXPECT_TRUE(!is_saved || cause_of(error).find("saved") != std::string::npos) << error.what();
    }
    expect_sound(path, 1);
    store.save(3, value_at(3));
    expect_sound(path, 3);
  }
  EXPECT_GE(failures, 12);
}

TEST_F(Crash, KillsLoseNoCommittedStep) {
  void* shared = ::mmap(nullptr, 8, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  auto& committed = *new (shared) std::atomic<std::int64_t>(-1);
  std::minstd_rand random(1);
  for (int kill = 0; kill < 200; ++kill) {
    const std::uint32_t calls_to_live = random() % 40;
    const pid_t child = ::fork();
    if (child == 0) {
      // Shortly after a random call, so that kills fall all over a save and a prune.
      std::uint32_t calls = 0;
      const SystemCallHook hook([&](auto, auto) {
        if (calls++ != calls_to_live) return 0;
        const auto delay = static_cast<useconds_t>(random() % 300);
        std::signal(SIGALRM, [](int) { ::raise(SIGKILL); });
        ::ualarm(delay + 1, 0);
        return 0;
      });
      for (Store store(folder(), {.keep_last = 2});; ++committed) {
        store.save(committed + 1, value_at(committed + 1), {.overwrite = true});
      }
    }
    int status = 0;
    ::waitpid(child, &status, 0);
    ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    expect_sound(folder(), committed);
  }
  EXPECT_GT(committed, 50);
  store::Client client(local_directory(folder()), {});
  store::prune(*client.folder, client.writer,
               {.retention = {1}, .is_thorough = true, .patience = {}});
  EXPECT_LE(
      std::ranges::count_if(fs::directory_iterator(folder() / "packs"),
                            [](const auto& entry) { return entry.path().extension() == ".pack"; }),
      3);
}

/// What a disk would hold after a power loss: the synced content of files, and for each folder
/// either its synced entries or its present ones.
class Disk {
 public:
  void note_sync(int descriptor) {
    const fs::path path = "/proc/self/fd/" + std::to_string(descriptor);
    if (fs::is_directory(path)) {
      synced_entries_[inode_of(path)] = entries_of(path);
    } else {
      synced_content_[inode_of(path)] = contents_of(path);
    }
  }

  /// Bit n of `eager` says that the n-th folder met got its entries to the disk without a sync.
  void recover(const fs::path& from, const fs::path& to, unsigned& eager) {
    fs::create_directories(to);
    const bool is_eager = (eager & 1) != 0;
    eager >>= 1;
    for (const auto& [name, inode] :
         is_eager ? entries_of(from) : synced_entries_[inode_of(from)]) {
      if (fs::is_directory(from / name)) {
        recover(from / name, to / name, eager);
      } else {
        std::ofstream(to / name, std::ios::binary) << synced_content_[inode];
      }
    }
  }

 private:
  using Entries = std::map<std::string, ino_t>;

  // Each file is held open, so that no other is given its number.
  ino_t inode_of(const fs::path& path) {
    platform::Descriptor file(::open(path.c_str(), O_PATH));
    struct stat status{};
    ::fstat(file.get(), &status);
    held_[status.st_ino] = std::move(file);
    return status.st_ino;
  }

  Entries entries_of(const fs::path& folder) {
    Entries entries;
    for (const auto& entry : fs::directory_iterator(folder))
      entries[entry.path().filename()] = inode_of(entry);
    return entries;
  }

  static std::string contents_of(const fs::path& path) {
    const SourcePtr source = open_source(path);
    return source->read_string(0, source->size());
  }

  std::map<ino_t, Entries> synced_entries_;
  std::map<ino_t, std::string> synced_content_;
  std::map<ino_t, platform::Descriptor> held_;
};

TEST_F(Crash, APowerLossAtAnyPointLosesNoCommittedStep) {
  const fs::path live = folder() / "live";
  fs::create_directory(live);
  Disk disk;
  std::int64_t committed = -1;
  int losses = 0;
  const auto lose_power = [&] {
    // The folders are: the one above the store, the store, its packs and its steps.
    for (const unsigned choice : {0b0000, 0b0111, 0b1011, 0b1111}) {
      unsigned eager = choice;
      disk.recover(live, folder() / "recovered", eager);
      if (committed >= 0 || Store::exists(folder() / "recovered" / "run"))
        expect_sound(folder() / "recovered" / "run", committed);
      fs::remove_all(folder() / "recovered");
      ++losses;
    }
  };
  const SystemCallHook hook([&](std::string_view call, int descriptor) {
    if (call != "write") lose_power();
    if (call == "sync") disk.note_sync(descriptor);
    return 0;
  });
  Store store(live / "run", {.keep_last = 2});
  for (const std::int64_t step : {0, 1, 2, 2, 3, 4}) {
    store.save(step, value_at(step), {.overwrite = true});
    committed = step;
  }
  store.prune({.keep_last = 1});
  EXPECT_GT(losses, 200);
}

}  // namespace
}  // namespace tensorkeep::testing
