// Places that allow less than a local disk: a bind-mounted file, and mounts of buckets.
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>

#include "support.hpp"
#include "system_calls.hpp"

namespace tensorkeep::testing {
namespace {

namespace fs = std::filesystem;

class Mounts : public InFolder {
 protected:
  fs::path path() const { return folder() / "value.pt"; }

  void save_text(const std::string& text) const { save(dict_of({byte_tensor(own(text))}), path()); }

  void expect_only(const std::string& text) const {
    EXPECT_EQ(contents(tensor_at(open(path()), "t0").storage), text);
    EXPECT_EQ(std::distance(fs::directory_iterator(folder()), {}), 1);
  }

  bool is_named_here(int descriptor) const {
    const fs::path target = fs::read_symlink("/proc/self/fd/" + std::to_string(descriptor));
    return target.parent_path() == fs::canonical(folder()) && fs::exists(target);
  }
};

TEST_F(Mounts, AFileThatCannotBeRenamedOntoIsWrittenInPlace) {
  for (const int refusal : {EBUSY, EXDEV, ENOSYS, EPERM}) {
    fs::remove(path());
    const SystemCallHook hook([&](std::string_view call, int /*descriptor*/) {
      return call == "rename" || call == "link" ? refusal : 0;
    });
    save_text(std::string(3 * kMiB, 'a'));
    save_text("shorter");
    expect_only("shorter");
  }
}

TEST_F(Mounts, WhatWasReadFromAFileNeverGetsItsNewBytes) {
  const SystemCallHook hook(
      [](std::string_view call, int /*descriptor*/) { return call == "rename" ? EBUSY : 0; });
  save_text("old");
  const File file = open(path(), false);
  {
    const SourcePtr source = open_source(path());
    const auto tensors = platform::Mapping::copy_on_write(source->descriptor(), source->size());
    EXPECT_THROW(save_text("new"), fs::filesystem_error);
  }
  EXPECT_EQ(contents(tensor_at(file, "t0").storage), "old");
  save_text("new");
  EXPECT_THROW(contents(tensor_at(file, "t0").storage), CorruptError);
  expect_only("new");
}

TEST_F(Mounts, ASignalToStopWaitsForTheCopy) {
  save_text("old");
  const pid_t child = ::fork();
  if (child == 0) {
    bool is_copying = false;
    const SystemCallHook hook([&](std::string_view call, int /*descriptor*/) {
      if (call == "sync" && is_copying) {
        ::raise(SIGTERM);
        fs::create_directory(folder() / "survived");
      }
      is_copying |= call == "rename";
      return call == "rename" ? EBUSY : 0;
    });
    save_text("new");
    ::_exit(0);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGTERM);
  EXPECT_TRUE(fs::remove(folder() / "survived"));
  expect_only("new");
}

TEST_F(Mounts, AFailureBeforeTheCopyLeavesTheOldFile) {
  save_text("old");
  const SystemCallHook hook([](std::string_view call, int /*descriptor*/) {
    if (call == "rename") return EBUSY;
    return call == "write" ? ENOSPC : 0;
  });
  EXPECT_THROW(save_text("new"), fs::filesystem_error);
  expect_only("old");
}

TEST_F(Mounts, AFolderThatIsOnlyWrittenInOrderWorks) {
  for (const bool can_rename : {true, false}) {
    int refused_writes = 0;
    const SystemCallHook hook([&](std::string_view call, int descriptor) {
      if (call == "write" && is_named_here(descriptor)) {
        ++refused_writes;
        return EINVAL;
      }
      return call == "rename" && !can_rename ? ENOSYS : 0;
    });
    const std::string text(3 * kMiB, can_rename ? 'a' : 'b');
    save_text(text);
    expect_only(text);
    // Such a mount has no unnamed files either.
    if (std::getenv("TENSORKEEP_PORTABLE_IO")) EXPECT_EQ(refused_writes, 1);
  }
}

}  // namespace
}  // namespace tensorkeep::testing
