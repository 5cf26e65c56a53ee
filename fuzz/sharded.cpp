#include <map>

#include "folders/folder.hpp"
#include "support.hpp"

namespace tensorkeep::fuzz {
namespace {

/// Files in one string, each after a line "==FILE name".
class PackedDirectory final : public Directory {
 public:
  explicit PackedDirectory(std::string_view rest) {
    constexpr std::string_view kMark = "==FILE ";
    while (rest.starts_with(kMark) && rest.find('\n') != std::string_view::npos) {
      const std::size_t start = rest.find('\n') + 1;
      const std::size_t end = std::min(rest.find(kMark, start), rest.size());
      const std::string_view name = rest.substr(kMark.size(), start - 1 - kMark.size());
      if (is_inside_folder(name)) files_.emplace(name, rest.substr(start, end - start));
      rest.remove_prefix(end);
    }
  }

  std::string location(const std::string& name) const override { return "folder/" + name; }
  Guarantees guarantees() const override { return {}; }

  std::optional<Status> status(const std::string& name) const override {
    if (!files_.contains(name)) return std::nullopt;
    return Status{.size = files_.at(name).size()};
  }

  DirectoryPtr subfolder(const std::string& /*name*/) const override {
    return std::make_shared<PackedDirectory>("");
  }

  std::vector<std::string> list() const override {
    std::vector<std::string> names;
    for (const auto& file : files_) names.push_back(file.first);
    return names;
  }

  SourcePtr open(const std::string& name) const override {
    require(is_inside_folder(name));
    if (!files_.contains(name))
      throw PathError("no such file", name, std::errc::no_such_file_or_directory);
    return source_of(files_.at(name));
  }

  // Reading changes nothing.
  std::unique_ptr<Sink> create(const std::string& /*name*/, Creation /*creation*/) const override {
    std::abort();
  }
  void remove(const std::string& /*name*/) const override { std::abort(); }

 private:
  std::map<std::string, std::string_view> files_;
};

}  // namespace

// An index with its shards, or a distributed checkpoint of either kind.
void run(std::string_view input) {
  load_both_ways([&](const ReadOptions& options) {
    try {
      const PackedDirectory folder(input);
      std::optional<File> file = read_folder(folder, folder.list(), options);
      if (!file) throw FormatError("it holds no checkpoint");
      return std::move(*file);
    } catch (const PathError& error) {
      throw FormatError(error.what());
    }
  });
}

}  // namespace tensorkeep::fuzz
