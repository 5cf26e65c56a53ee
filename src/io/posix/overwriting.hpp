#pragma once

#include <sys/stat.h>

#include <array>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <mutex>

// A rename leaves the old bytes to whoever is reading them, but a copy over the file does not. So
// this process keeps track of what it reads, for the places where a save has to copy.
namespace tensorkeep {

/// Says, for as long as it lives, that a file is being read.
class FileUse {
 public:
  enum class Kind : std::uint8_t {
    Source,   ///< Its reads can fail.
    Tensors,  ///< It is their memory, which would change or fault without a word.
  };

  FileUse(const struct stat& file, Kind kind);
  FileUse(const FileUse&) = delete;
  FileUse& operator=(const FileUse&) = delete;
  ~FileUse();

  /// Call it after a read. Throws CorruptError if that may have had another file's bytes.
  void require_unchanged() const;

 private:
  friend class Overwriting;

  std::pair<dev_t, ino_t> file_;
  Kind kind_;
  std::atomic<bool> is_overwritten_ = false;
};

/// Lives while a file is copied over. A signal to stop the process waits until it is destroyed.
class Overwriting {
 public:
  /// Makes the file's sources fail from now on. Throws, naming `path`, if tensors are mapped from
  /// it.
  Overwriting(const struct stat& file, const std::filesystem::path& path);
  Overwriting(const Overwriting&) = delete;
  Overwriting& operator=(const Overwriting&) = delete;
  ~Overwriting();

 private:
  static constexpr std::array kSignals{SIGHUP, SIGINT, SIGTERM};

  std::unique_lock<std::mutex> only_one_;
  std::array<bool, kSignals.size()> is_held_back_{};
};

}  // namespace tensorkeep
