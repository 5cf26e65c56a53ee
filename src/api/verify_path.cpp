#include "api/verify_path.hpp"

#include <algorithm>
#include <array>
#include <set>

#include <fmt/format.h>

#include "api/locator.hpp"
#include "base/text.hpp"
#include "folders/dcp.hpp"
#include "folders/sharded.hpp"
#include "tensorkeep/store.hpp"

namespace tensorkeep {
namespace {

namespace fs = std::filesystem;

void check_data(const File& file, Verdict& verdict, std::string_view place = "") {
  verdict.has_checksums &= file.has_checksums;
  for (Damage& damage : find_damage(file)) {
    damage.cause.insert(0, place);
    verdict.damage.push_back(std::move(damage));
  }
}

void check_store(const StoreLocator& located, Verdict& verdict) {
  for (const auto& [step, cause] : Store(located.folder).verify(located.step)) {
    verdict.damage.push_back({{fmt::format("step {}", step)}, cause});
  }
}

/// Each save in the file, or the shards if it is an index.
void check_file(Verdict& verdict) {
  const SourcePtr source = open_source(verdict.path);
  if (is_index(*source)) {
    const DirectoryPtr folder = local_directory(verdict.path.parent_path());
    try {
      return check_data(read_sharded(*source, *folder, true), verdict);
    } catch (const fs::filesystem_error& error) {
      if (error.code() != std::errc::no_such_file_or_directory) throw;
      throw CorruptError(
          fmt::format("the shard {} is missing", in_quotes(error.path1().filename().string())));
    }
  }
  File file = read_file(source);
  check_data(file, verdict);
  for (std::uint64_t offset = file.size; offset < source->size(); offset += file.size) {
    const std::string place = fmt::format("from byte {} on: ", offset);
    try {
      file = read_file(skip_bytes(source, offset));
    } catch (const Error& error) {
      throw CorruptError(place + error.what());
    }
    check_data(file, verdict, place);
  }
}

template <class Check>
Verdict judge(const fs::path& path, const Check& check) {
  Verdict verdict{path};
  try {
    check(verdict);
  } catch (const CorruptError& error) {
    verdict.damage.push_back({{}, error.what()});
  }
  return verdict;
}

/// What a file's name promises.
enum class Promise : std::uint8_t { Nothing, MaybeCheckpoint, Checkpoint };

Promise promise_of(const fs::path& path) {
  constexpr auto kCertain =
      std::to_array<std::string_view>({".ckpt", ".pt", ".pth", ".pth.tar", ".safetensors"});
  constexpr auto kTrainerFiles =
      std::to_array<std::string_view>({"adapter_model", "diffusion_pytorch_model", "optimizer",
                                       "pytorch_model", "scheduler", "training_args"});
  const std::string name = path.filename().string();
  if (std::ranges::any_of(kCertain, [&](auto suffix) { return name.ends_with(suffix); }))
    return Promise::Checkpoint;
  if (name.ends_with(".pkl") || name.ends_with(".pickle")) return Promise::MaybeCheckpoint;
  // OpenVINO's weights are a .bin beside an .xml.
  if (!name.ends_with(".bin") || fs::exists(fs::path(path).replace_extension(".xml")))
    return Promise::Nothing;
  const bool is_known =
      std::ranges::any_of(kTrainerFiles, [&](auto stem) { return name.starts_with(stem); });
  return is_known ? Promise::Checkpoint : Promise::MaybeCheckpoint;
}

class FolderVerifier {
 public:
  std::vector<Verdict> run(const fs::path& folder) {
    visit(folder);
    return std::move(verdicts_);
  }

 private:
  void visit(const fs::path& folder) {
    if (!visited_.insert(fs::canonical(folder)).second) return;
    if (Store::exists(folder)) {
      verdicts_.push_back(
          attempt(folder, [&](Verdict& verdict) { check_store({folder, std::nullopt}, verdict); }));
      return;
    }
    const DirectoryPtr directory = local_directory(folder);
    std::vector<std::string> names = directory->list();
    std::ranges::sort(names);
    if (std::erase_if(names, dcp::is_own_file) > 0) check_distributed(*directory);
    // Hidden names are those of version control, caches and unfinished saves.
    std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
    for (const std::string& name : names) {
      if (name.ends_with(kIndexSuffix)) check_index(folder / name);
    }
    std::vector<std::string> checked;
    for (const std::string& name : names) {
      const fs::path path = folder / name;
      if (fs::is_directory(path)) {
        visit(path);
      } else if (!covered_.contains(path) && check_if_checkpoint(path)) {
        checked.push_back(name);
      }
    }
    note_missing_shard(folder, checked);
  }

  void check_distributed(const Directory& folder) {
    verdicts_.push_back(attempt(folder.location(), [&](Verdict& verdict) {
      try {
        check_data(dcp::read_merged(folder, true), verdict);
      } catch (const fs::filesystem_error& error) {
        if (error.code() != std::errc::no_such_file_or_directory) throw;
        throw CorruptError(
            fmt::format("{}: {}", in_quotes(error.path1().filename().string()), cause_of(error)));
      }
    }));
  }

  void check_index(const fs::path& index) {
    covered_.insert(index);
    // TensorFlow and Flax have indexes too.
    const fs::path kind = index.stem().stem().extension();
    if (kind == ".h5" || kind == ".msgpack") return;
    verdicts_.push_back(attempt(index, [&](Verdict& verdict) {
      check_file(verdict);
      // If that throws, the shards are checked one by one.
      for (const std::string& shard : shards_in_index(*open_regular_file(index)))
        covered_.insert(index.parent_path() / shard);
    }));
    if (verdicts_.back().status() == Verdict::Status::Damaged)
      has_damaged_index_.insert(index.parent_path());
  }

  /// Returns whether it is one, by its name or by its content.
  bool check_if_checkpoint(const fs::path& path) {
    const Promise promise = promise_of(path);
    bool is_checkpoint = promise != Promise::Nothing;
    if (!is_checkpoint && !fs::is_regular_file(path)) return false;
    Verdict verdict = attempt(path, [&](Verdict& verdict) {
      if (!fs::exists(path)) throw CorruptError("it is a link to a file that is missing");
      const SourcePtr source = open_regular_file(path);
      is_checkpoint = is_checkpoint || is_torch_file_or_safetensors(*source);
      if (!is_checkpoint) return;
      try {
        check_file(verdict);
      } catch (const FormatError& error) {
        if (promise == Promise::Checkpoint && !starts_as_save(*source))
          throw CorruptError(error.what());
        throw;
      }
    });
    if (is_checkpoint) verdicts_.push_back(std::move(verdict));
    return is_checkpoint;
  }

  void note_missing_shard(const fs::path& folder, const std::vector<std::string>& names) {
    if (has_damaged_index_.contains(folder)) return;
    if (const std::optional<std::string> missing = find_missing_shard(names)) {
      verdicts_.push_back({.path = folder / *missing, .damage = {{{}, "this shard is missing"}}});
    }
  }

  /// One file that cannot be checked must not hide the rest.
  template <class Check>
  static Verdict attempt(const fs::path& path, const Check& check) {
    return judge(path, [&](Verdict& verdict) {
      try {
        check(verdict);
      } catch (const FormatError& error) {
        verdict.obstacle = error.what();
      } catch (const fs::filesystem_error& error) {
        verdict.obstacle = cause_of(error);
      }
    });
  }

  std::vector<Verdict> verdicts_;
  std::set<fs::path> visited_;  ///< Folders, since links may lead round a cycle.
  std::set<fs::path> covered_;  ///< Indexes, and the shards that were checked through them.
  std::set<fs::path> has_damaged_index_;
};

}  // namespace

Verdict::Status Verdict::status() const {
  if (!damage.empty()) return Status::Damaged;
  if (!obstacle.empty()) return Status::NotChecked;
  return has_checksums ? Status::Intact : Status::NoChecksums;
}

std::string_view name_of(Verdict::Status status) {
  constexpr std::array kNames{"intact", "no checksums", "damaged", "not checked"};
  return kNames[static_cast<std::size_t>(status)];
}

std::vector<Verdict> verify_path(const fs::path& path) {
  if (const std::optional<StoreLocator> located = locate_store(path)) {
    return {judge(path, [&](Verdict& verdict) { check_store(*located, verdict); })};
  }
  if (!fs::is_directory(path)) return {judge(path, check_file)};
  std::vector<Verdict> verdicts = FolderVerifier().run(path);
  if (verdicts.empty())
    throw PathError("it is a folder that holds no checkpoint", path, std::errc::is_a_directory);
  return verdicts;
}

}  // namespace tensorkeep
