#include "folders/archive.hpp"

#include <mutex>
#include <set>

#include <algorithm>

#include "folders/dcp.hpp"
#include "folders/folder.hpp"
#include "folders/sharded.hpp"
#include "formats/torch/files.hpp"
#include "formats/zipped.hpp"
#include "io/mover.hpp"
#include "tensorkeep/context.hpp"
#include "value/compact.hpp"
#include "value/paths.hpp"
#include "value/views.hpp"
#include "value/walk.hpp"

namespace tensorkeep {
namespace {

struct Archive {
  ArchiveMembers members;
  /// Whether the archive's own checksums have covered all that was opened.
  std::shared_ptr<bool> is_verified = std::make_shared<bool>(false);
};

// A parser goes back and forth, which a deflate stream cannot.
SourcePtr unpack(const StoragePtr& content) {
  std::uint64_t done = 0;
  return spool([&](std::span<std::byte> out) {
    out = out.first(std::min<std::uint64_t>(out.size(), content->size() - done));
    content->read(done, out);
    done += out.size();
    if (out.empty()) content->verify();
    return out.size();
  });
}

// A member has one CRC for all of it, so it is checked at once unless it has finer ones of its own.
SourcePtr open_member(const ZipReader& zip, const ZipReader::Record& record, bool verify,
                      bool& is_verified) {
  const StoragePtr content = zip.open(record);
  if (content->access() == Access::Sequential) return unpack(content);
  SourcePtr source = storage_source(content);
  if (!verify || starts_as_torch_zip(head_of(*source))) {
    is_verified = false;
  } else {
    run_transfer({content}, [&] { return in_quotes(record.name); });
  }
  return source;
}

/// Whether it is one file of a known format, and not a folder that happens to have a data.pkl.
bool is_one_file(const ZipReader& zip) {
  if (is_plain_archive(zip)) return false;
  const std::optional<std::string> saved = find_saved_folder(zip);
  if (!saved || is_exported(zip)) return true;
  return std::ranges::none_of(zip.records(), [&](const ZipReader::Record& record) {
    const std::string& name = record.name;
    if (name.starts_with("__MACOSX/") || name.starts_with(*saved + "extra/")) return false;
    return names_checkpoint(name) || name.ends_with(".bin") ||
           (name.ends_with("/data.pkl") && name != *saved + "data.pkl");
  });
}

std::optional<Archive> list_zip(const SourcePtr& source, const ReadOptions& options) {
  std::shared_ptr<ZipReader> zip;
  try {
    zip = std::make_shared<ZipReader>(source, options.verify);
  } catch (const CorruptError&) {
    return std::nullopt;  // The reader of torch's zips reports it, or salvages.
  }
  if (is_one_file(*zip)) return std::nullopt;
  Archive archive;
  *archive.is_verified = zip->has_checksums();
  for (const ZipReader::Record& record : zip->records()) {
    archive.members[record.name] = {
        record.size,
        [zip, &record, verify = options.verify, flag = archive.is_verified] {
          return open_member(*zip, record, verify, *flag);
        },
        [zip, &record] { return zip->open(record); }};
  }
  return archive;
}

std::optional<Archive> list_archive(const SourcePtr& source, const ReadOptions& options) {
  const std::string head = head_of(*source);
  if (starts_as_zip(head))
    return is_padded_as_torchs(head) ? std::nullopt : list_zip(source, options);
  if (starts_as_save(head)) return std::nullopt;
  if (starts_as_tar(head)) return Archive{list_tar(source)};
  if (head.starts_with("\x1f\x8b") && starts_as_tar(gunzip_head(source, 512)))
    return Archive{list_tar(gunzip(source)), std::make_shared<bool>(true)};
  return std::nullopt;
}

/// Shards are opened on several threads.
struct OpenedNames {
  std::mutex mutex;
  std::set<std::string> names;

  void add(const std::string& name) {
    const std::scoped_lock lock(mutex);
    names.insert(name);
  }
};

using Parts = std::vector<std::pair<std::string, File>>;

/// Whether its files belong together, and are read as such a folder is outside an archive.
bool is_one_checkpoint(const std::vector<std::string>& names) {
  return is_unzipped(names) || std::ranges::any_of(names, [](const std::string& name) {
           return dcp::is_own_file(name) || name.ends_with(kIndexSuffix) || name == "MLmodel" ||
                  name == "config.json" || name == "adapter_config.json";
         });
}

/// `heads` has the same files, for a look at their starts that unpacks nothing.
void find_parts(const Directory& folder, const Directory& heads, const ReadOptions& options,
                Parts& parts) {
  std::vector<std::string> names = folder.list();
  std::erase_if(names,
                [](const auto& name) { return name.starts_with("._") || name == "__MACOSX"; });
  std::string path = folder.location("");
  if (std::optional<File> file =
          is_one_checkpoint(names) ? read_folder(folder, names, options) : std::nullopt) {
    if (!path.empty()) path.pop_back();
    parts.emplace_back(path.empty() ? "model" : path, std::move(*file));
    return;
  }
  if (const std::optional<std::string> missing = find_missing_shard(names))
    throw CorruptError("it is an archive that lacks the shard " + in_quotes(path + *missing));
  for (const std::string& name : names) {
    const std::optional<Directory::Status> status = folder.status(name);
    if (status && status->kind == Directory::Status::Kind::Folder) {
      find_parts(*folder.subfolder(name), *heads.subfolder(name), options, parts);
    } else if (names_checkpoint(name) || name.ends_with(".npz") || name.ends_with(".npy") ||
               starts_as_checkpoint(head_of(*heads.open(name)))) {
      parts.emplace_back(path + name.substr(0, name.rfind('.')),
                         with_context([&] { return in_quotes(path + name); },
                                      [&] { return read_whole_file(folder.open(name), options); }));
    }
  }
}

void check_if_checkpoint(const std::string& name, const ArchiveMember& member) {
  if (!starts_as_checkpoint(head_of(*storage_source(member.content())))) return;
  const File file = read_whole_file(member.open(), {});
  std::vector<Transfer> checks;
  for (const StorageUse& use : storages_of(file.root())) checks.push_back({use.storage});
  run_transfers(checks, [&](std::size_t) { return in_quotes(name); });
}

/// So that a verification covers the members that a load has no use for.
void add_unopened(const ArchiveMembers& members, const std::set<std::string>& opened, File& file) {
  for (const auto& [name, member] : members) {
    if (opened.contains(name)) continue;
    file.unused.push_back({name, deferred_check([name, member] {
                             run_transfer({member.content()}, [&] { return in_quotes(name); });
                             check_if_checkpoint(name, member);
                           })});
  }
}

File join(Parts parts) {
  if (parts.size() == 1) return std::move(parts.front().second);
  File whole{.format = Format::Archive, .has_checksums = true};
  std::vector<NamedNode> values;
  for (auto& [path, file] : parts) {
    values.push_back({path, Copier(whole.graph).copy(file.root())});
    whole.has_checksums &= file.has_checksums;
    std::ranges::move(file.unused, std::back_inserter(whole.unused));
    for (const std::string& name : file.lost) whole.lost.push_back(join_path(path, name));
  }
  make_paths_unique(values);
  Dict dict;
  for (const auto& [path, value] : values) dict.pairs.emplace_back(whole.graph.text(path), value);
  whole.graph.set_root(whole.graph.add(std::move(dict)));
  return whole;
}

}  // namespace

std::optional<File> read_archive(const SourcePtr& source, const ReadOptions& options) {
  const std::optional<Archive> archive = list_archive(source, options);
  if (!archive) return std::nullopt;
  if (archive->members.contains("pickle") && archive->members.contains("storages")) {
    throw FormatError("it is in the tar format of torch from before 2017, which is not supported",
                      "Load it with torch and save it again");
  }
  const auto opened = std::make_shared<OpenedNames>();
  ArchiveMembers noting = archive->members;
  ArchiveMembers heads = archive->members;
  for (const auto& [name, member] : archive->members) {
    heads[name].open = [content = member.content] { return storage_source(content()); };
    noting[name].open = [name, open = member.open, opened] {
      opened->add(name);
      return open();
    };
  }
  Parts parts;
  try {
    find_parts(*archive_directory(noting), *archive_directory(heads), options, parts);
  } catch (const PathError& error) {
    if (!is_missing(error) && error.code() != std::errc::is_a_directory) throw;
    throw CorruptError("it is an archive that lacks " + in_quotes(error.path1().string()));
  }
  if (parts.empty()) throw FormatError("it is a zip or tar archive, with no checkpoint in it");
  File file = join(std::move(parts));
  add_unopened(archive->members, opened->names, file);
  file.has_checksums |= *archive->is_verified;
  file.size = source->size();
  file.version = source->version();
  return file;
}

}  // namespace tensorkeep
