#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "run.hpp"
#include "tensorkeep/text.hpp"

namespace {

/// The drivers for URLs are fsspec's, and so need Python. pip installs this script beside the
/// command, and it runs the same code with them. It is empty in a build without Python.
constexpr std::string_view kCommandWithDrivers = TENSORKEEP_COMMAND_WITH_DRIVERS;

[[noreturn]] void start_again_with_drivers(const std::string& url, char** argv) {
  const auto script =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename(kCommandWithDrivers);
  ::execv(script.c_str(), argv);
  throw tensorkeep::PathError("it is a URL, and " + tensorkeep::printable(script.string()) +
                                  ", which has the drivers for those, cannot be run",
                              tensorkeep::without_secrets(url), std::errc::protocol_not_supported);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): run() reports all that the command throws.
int main(int argc, char** argv) {
  // A reader that has seen enough, as `head` has, ends the command without a word.
  std::signal(SIGPIPE, SIG_DFL);
  tensorkeep::UrlResolver resolve_url;
  if (!kCommandWithDrivers.empty()) {
    resolve_url = [argv](const std::string& url) -> tensorkeep::Address {
      start_again_with_drivers(url, argv);
    };
  }
  return tensorkeep::cli::run({argv + 1, argv + argc}, resolve_url);
}
