#include <algorithm>
#include <set>

#include "folders/archive.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep {
namespace {

struct Tree {
  ArchiveMembers files;
  std::map<std::string, std::set<std::string>> names;  ///< By their folder's path, with its slash.

  void add(const std::string& spelled, const ArchiveMember& member) {
    constexpr std::ptrdiff_t kDeepest = 32;
    if (!is_inside_folder(spelled) || spelled.ends_with('/')) return;
    if (std::ranges::count(spelled, '/') > kDeepest)
      throw FormatError("the path " + in_quotes(spelled) + " in it is past the limit of depth");
    const std::string path = std::filesystem::path(spelled).lexically_normal();
    files[path] = member;
    for (std::size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
      end = path.find('/', start);
      names[path.substr(0, start)].insert(path.substr(start, end - start));
    }
  }
};

class ArchiveDirectory final : public Directory {
 public:
  ArchiveDirectory(std::shared_ptr<const Tree> tree, std::string path)
      : tree_(std::move(tree)), path_(std::move(path)) {}

  std::string location(const std::string& name) const override { return path_ + name; }
  Guarantees guarantees() const override { return {}; }

  std::vector<std::string> list() const override {
    const auto found = tree_->names.find(path_);
    if (found == tree_->names.end()) return {};
    return {found->second.begin(), found->second.end()};
  }

  std::optional<Status> status(const std::string& name) const override {
    if (const auto file = tree_->files.find(path_ + name); file != tree_->files.end())
      return Status{.size = file->second.size};
    if (tree_->names.contains(path_ + name + "/")) return Status{Status::Kind::Folder};
    return std::nullopt;
  }

  DirectoryPtr subfolder(const std::string& name) const override {
    return std::make_shared<ArchiveDirectory>(tree_, path_ + name + "/");
  }

  SourcePtr open(const std::string& name) const override {
    const auto file = tree_->files.find(path_ + name);
    if (file != tree_->files.end()) return file->second.open();
    throw PathError(
        "the archive has no such file", location(name),
        status(name) ? std::errc::is_a_directory : std::errc::no_such_file_or_directory);
  }

  std::unique_ptr<Sink> create(const std::string& name, Creation /*creation*/) const override {
    refuse_change(name);
  }
  void remove(const std::string& name) const override { refuse_change(name); }

 private:
  [[noreturn]] void refuse_change(const std::string& name) const {
    throw PathError("it is inside an archive", location(name), std::errc::read_only_file_system);
  }

  std::shared_ptr<const Tree> tree_;
  std::string path_;
};

}  // namespace

DirectoryPtr archive_directory(const ArchiveMembers& members) {
  const auto tree = std::make_shared<Tree>();
  for (const auto& [path, member] : members) tree->add(path, member);
  return std::make_shared<ArchiveDirectory>(tree, "");
}

}  // namespace tensorkeep
