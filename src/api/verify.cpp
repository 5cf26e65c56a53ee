#include <algorithm>
#include <array>
#include <set>

#include <fmt/format.h>

#include "api/files.hpp"
#include "folders/archive.hpp"
#include "folders/dcp.hpp"
#include "folders/file_list.hpp"
#include "folders/folder.hpp"
#include "folders/sharded.hpp"
#include "formats/lookalikes.hpp"
#include "store/folder.hpp"
#include "tensorkeep/context.hpp"
#include "tensorkeep/inspect.hpp"
#include "tensorkeep/store.hpp"

namespace tensorkeep {
namespace {

namespace fs = std::filesystem;
using Kind = Directory::Status::Kind;
using Names = std::vector<std::string>;

void check_data(const File& file, Verdict& verdict, std::string_view place = "") {
  verdict.has_checksums &= file.has_checksums;
  for (Damage& damage : find_damage(file)) {
    damage.cause.insert(0, place);
    verdict.damage.push_back(std::move(damage));
  }
}

void check_store(const DirectoryPtr& folder, std::optional<std::int64_t> only_step,
                 Verdict& verdict) {
  for (const auto& [step, cause, is_repairable] : Store(folder).verify(only_step)) {
    verdict.damage.push_back(
        {is_repairable ? Names{} : Names{fmt::format("step {}", step)}, cause});
  }
}

/// For a checkpoint of several files, any of which it is damage to lack.
template <class Read>
void check_all_parts(const Read& read, Verdict& verdict) {
  try {
    check_data(read(), verdict);
  } catch (const fs::filesystem_error& error) {
    if (!is_missing(error)) throw;
    throw CorruptError(fmt::format("{}: {}", printable(error.path1().string()), cause_of(error)));
  }
}

/// Each save in the file, or the shards if it is an index.
void check_file(const Directory& folder, const SourcePtr& source, Verdict& verdict) {
  if (starts_as_json(head_of(*source))) {
    return check_all_parts([&] { return read_sharded(*source, folder, {}); }, verdict);
  }
  File file = open(source);
  check_data(file, verdict);
  for (std::uint64_t offset = file.size; offset < source->size(); offset += file.size) {
    const std::string place = fmt::format("from byte {} on: ", offset);
    try {
      file = read_file(skip_bytes(source, offset));
    } catch (const Error& error) {
      throw CorruptError(place + error.description());
    }
    check_data(file, verdict, place);
  }
}

template <class Check>
Verdict judge(std::string location, const Check& check) {
  Verdict verdict{std::move(location)};
  try {
    check(verdict);
  } catch (const CorruptError& error) {
    verdict.damage.push_back({{}, error.description()});
  }
  return verdict;
}

/// judge() within a folder, where one file that cannot be checked must not hide the rest.
template <class Check>
Verdict attempt(std::string location, const Check& check) {
  return judge(std::move(location), [&](Verdict& verdict) {
    try {
      check(verdict);
    } catch (const FormatError& error) {
      verdict.obstacle = error.description();
    } catch (const fs::filesystem_error& error) {
      verdict.obstacle = cause_of(error);
    }
  });
}

/// What a file's name promises.
enum class Promise : std::uint8_t { Nothing, MaybeCheckpoint, Checkpoint };

Promise promise_of(const std::string& name, const Names& sorted_names) {
  constexpr auto kTrainerFiles =
      std::to_array<std::string_view>({"adapter_model", "diffusion_pytorch_model", "optimizer",
                                       "pytorch_model", "scheduler", "training_args"});
  if (names_checkpoint(name) || name.ends_with(".nemo") || name.ends_with(".npz"))
    return Promise::Checkpoint;
  if (name.ends_with(".pkl") || name.ends_with(".pickle")) return Promise::MaybeCheckpoint;
  // OpenVINO's weights are a .bin beside an .xml.
  if (!name.ends_with(".bin") ||
      std::ranges::binary_search(sorted_names, fs::path(name).replace_extension(".xml").string())) {
    return Promise::Nothing;
  }
  const bool is_known =
      std::ranges::any_of(kTrainerFiles, [&](auto stem) { return name.starts_with(stem); });
  return is_known ? Promise::Checkpoint : Promise::MaybeCheckpoint;
}

// TensorFlow and Flax have indexes too.
bool names_index(const std::string& name) {
  const fs::path kind = fs::path(name).stem().stem().extension();
  return name.ends_with(kIndexSuffix) && kind != ".h5" && kind != ".msgpack";
}

/// Verifies the files of one folder.
class FolderCheck {
 public:
  FolderCheck(const Directory& folder, Names names, std::vector<Verdict>& verdicts)
      : folder_(folder), verdicts_(verdicts), names_(std::move(names)) {}

  /// Returns the names of its subfolders.
  Names run() {
    std::ranges::sort(names_);
    if (std::erase_if(names_, dcp::is_own_file) > 0) check_distributed();
    // Hidden names are those of version control, caches and unfinished saves.
    std::erase_if(names_, [](const std::string& name) { return name.starts_with('.'); });
    for (const std::string& name : names_) {
      if (names_index(name)) check_index(name);
    }
    Names subfolders;
    for (const std::string& name : names_) {
      if (covered_.contains(name)) continue;
      const std::optional<Directory::Status> status = folder_.status(name);
      if (status && status->kind == Kind::Folder) {
        subfolders.push_back(name);
      } else {
        check_if_checkpoint(name, status);
      }
    }
    note_missing_shard();
    return subfolders;
  }

 private:
  void check_distributed() {
    verdicts_.push_back(attempt(folder_.location(""), [&](Verdict& verdict) {
      check_all_parts([&] { return dcp::read_merged(folder_, true); }, verdict);
    }));
  }

  void check_index(const std::string& name) {
    covered_.insert(name);
    verdicts_.push_back(attempt(folder_.location(name), [&](Verdict& verdict) {
      const SourcePtr index = folder_.open(name);
      check_file(folder_, index, verdict);
      // If that throws, the shards are checked one by one.
      for (std::string& shard : shards_in_index(*index)) covered_.insert(std::move(shard));
    }));
    has_damaged_index_ |= verdicts_.back().status() == Verdict::Status::Damaged;
  }

  /// It is one by its name or by its content.
  void check_if_checkpoint(const std::string& name,
                           const std::optional<Directory::Status>& status) {
    // A .tar is known by its content, unless that is gone.
    const bool is_emptied = name.ends_with(".tar") && status && status->size == 0;
    const Promise promise = is_emptied ? Promise::Checkpoint : promise_of(name, names_);
    bool is_checkpoint = promise != Promise::Nothing;
    if (!is_checkpoint && (!status || status->kind != Kind::File)) return;
    Verdict verdict = attempt(folder_.location(name), [&](Verdict& verdict) {
      if (!status) throw CorruptError("it is a link to a file that is missing");
      const SourcePtr source = folder_.open(name);
      const std::string head = head_of(*source);
      is_checkpoint = is_checkpoint || starts_as_checkpoint(head);
      try {
        if (is_checkpoint) check_file(folder_, source, verdict);
      } catch (const FormatError& error) {
        if (promise == Promise::Checkpoint && !starts_as_save(head) && !starts_as_tar(head) &&
            !other_format(head))
          throw CorruptError(error.description());
        throw;
      } catch (const CorruptError& error) {
        // joblib's files and raw numbers may start as a pickle does.
        if (promise == Promise::MaybeCheckpoint && !starts_as_checkpoint(head))
          throw FormatError(error.description());
        throw;
      }
    });
    if (!is_checkpoint) return;
    verdicts_.push_back(std::move(verdict));
    checked_singly_.push_back(name);
  }

  void note_missing_shard() {
    if (has_damaged_index_ || !find_missing_shard(checked_singly_)) return;
    Names present = checked_singly_;
    present.insert(present.end(), covered_.begin(), covered_.end());
    const std::optional<std::string> missing = find_missing_shard(present);
    if (!missing) return;
    verdicts_.push_back(
        {.location = folder_.location(*missing), .damage = {{{}, "this shard is missing"}}});
  }

  const Directory& folder_;
  std::vector<Verdict>& verdicts_;
  Names names_;
  std::set<std::string> covered_;  ///< Indexes, and the shards that were checked through them.
  Names checked_singly_;
  bool has_damaged_index_ = false;
};

/// `visited` has the identities of folders, since links may lead round a cycle.
void verify_folder(const DirectoryPtr& folder, std::set<std::string>& visited,
                   std::vector<Verdict>& verdicts) {
  if (!visited.insert(folder->identity()).second) return;
  Names names = folder->list();
  if (is_unzipped(names)) {
    verdicts.push_back(attempt(folder->location(""), [&](Verdict& verdict) {
      check_data(open(Address{folder}), verdict);
    }));
    return;
  }
  if (std::ranges::count(names, kFileListName) > 0) {
    verdicts.push_back(attempt(folder->location(kFileListName), [&](Verdict& verdict) {
      for (const ChangedFile& file : find_changed_files(folder))
        verdict.damage.push_back({{file.path}, file.cause});
    }));
  }
  const bool is_store = Store::exists(*folder);
  if (is_store) {
    verdicts.push_back(attempt(folder->location(""), [&](Verdict& verdict) {
      check_store(folder, std::nullopt, verdict);
    }));
  }
  for (const std::string& name : FolderCheck(*folder, std::move(names), verdicts).run()) {
    if (is_store && store::Folder::is_own_subfolder(name)) continue;
    if (store::Folder::holds_steps(*folder, name)) {
      verdicts.push_back(
          {.location = folder->location(""),
           .damage = {
               {{}, "it has the steps of a store, but its file tensorkeep-store is missing"}}});
    }
    verify_folder(folder->subfolder(name), visited, verdicts);
  }
}

std::vector<Verdict> verify_unlabelled(const Address& address) {
  if (address.step) {
    return {judge(address.label(),
                  [&](Verdict& verdict) { check_store(address.folder, address.step, verdict); })};
  }
  if (const SourcePtr source = open_file_or_its_index(address)) {
    return {judge(address.label(),
                  [&](Verdict& verdict) { check_file(*address.folder, source, verdict); })};
  }
  std::set<std::string> visited;
  std::vector<Verdict> verdicts;
  verify_folder(address.as_folder(), visited, verdicts);
  if (!verdicts.empty()) return verdicts;
  if (address.as_folder()->list().empty()) throw_missing_or_empty(address);
  throw PathError("it is a folder that holds no checkpoint", address.label(),
                  std::errc::is_a_directory);
}

}  // namespace

std::vector<Verdict> verify(const Address& address) {
  return in_file(address.label(), [&] { return verify_unlabelled(address); });
}

std::vector<Verdict> verify_all(const std::vector<Address>& addresses) {
  std::vector<Verdict> verdicts;
  for (const Address& address : addresses) {
    const Verdict failure = attempt(address.label(), [&](Verdict&) {
      std::ranges::move(verify_unlabelled(address), std::back_inserter(verdicts));
    });
    if (failure.status() != Verdict::Status::Intact) verdicts.push_back(failure);
  }
  return verdicts;
}

}  // namespace tensorkeep
