#include "store/folder.hpp"

#include <algorithm>
#include <cstdlib>

#include <fmt/format.h>

#include "io/parallel.hpp"
#include "store/pack.hpp"
#include "store/version1/steps.hpp"
#include "tensorkeep/context.hpp"

namespace tensorkeep::store {
namespace {

using std::filesystem::filesystem_error;

constexpr const char* kMarker = "tensorkeep-store";
constexpr const char* kSteps = "steps";
constexpr const char* kPacks = "packs";
constexpr std::string_view kVersion1 = "tensorkeep-store 1\n";
constexpr std::string_view kVersion2 = "tensorkeep-store 2\n";

/// How many commits can follow one before its writer cannot tell whether it counted.
constexpr std::size_t kRememberedCommits = 32;

std::string witness_name(std::uint64_t sequence) { return fmt::format("{:010}.witness", sequence); }

bool is_believed(std::uint64_t sequence, const std::vector<std::uint64_t>& listed) {
  return listed.empty() || listed.back() < sequence + kKeptIndexes;
}

/// Invariant 4. Returns false if a step needs any other pack.
bool name_needed_packs(Index& index, const PackInfos& added) {
  PackInfos needed;
  for (const Step& step : index.steps) {
    for (const Part& part : step.parts) {
      for (const PackId& id : part.needs) {
        const bool is_new = id.born >= index.fence && added.contains(id);
        if (!is_new && !index.packs.contains(id)) return false;
        needed.try_emplace(id, (is_new ? added : index.packs).at(id));
      }
    }
  }
  index.packs = std::move(needed);
  return true;
}

void list_pieces_not_in(const Index& index, const PackInfos& packs,
                        std::vector<std::string>& names) {
  for (const auto& [id, info] : packs) {
    for (std::size_t piece = 0; !index.packs.contains(id) && piece < piece_count(info); ++piece)
      names.push_back(piece_name(id, piece));
  }
}

}  // namespace

Folder::Folder(DirectoryPtr root)
    : root_(std::move(root)), steps_(root_->subfolder(kSteps)), packs_(root_->subfolder(kPacks)) {}

bool Folder::is_store(const Directory& folder) { return folder.status(kMarker).has_value(); }

bool Folder::is_own_subfolder(std::string_view name) { return name == kSteps || name == kPacks; }

bool Folder::holds_steps(const Directory& folder, const std::string& name) {
  return name == kSteps && folder.status(kPacks) &&
         std::ranges::any_of(folder.subfolder(name)->list(), [](const std::string& file) {
           return file.ends_with(".index") || file.ends_with(".step");
         });
}

std::string Folder::label_of(std::optional<std::int64_t> step) const {
  return Address{root_, "", step}.label();
}

std::string Folder::index_name(std::uint64_t sequence) {
  return fmt::format("{:010}.index", sequence);
}

Folder::Listing Folder::list() const {
  Listing listed;
  for (const std::string& name : steps_->list()) {
    const std::uint64_t sequence = std::strtoull(name.c_str(), nullptr, 10);
    if (index_name(sequence) == name) listed.indexes.push_back(sequence);
    if (witness_name(sequence) == name) listed.witnesses.push_back(sequence);
  }
  std::ranges::sort(listed.indexes);
  std::ranges::sort(listed.witnesses);
  return listed;
}

ProtectedFile Folder::open_index(std::uint64_t sequence) const {
  return ProtectedFile::measured(steps_->open(index_name(sequence)),
                                 static_cast<std::uint32_t>(sequence));
}

std::optional<std::string> Folder::read_marker() const {
  if (!is_store(*root_)) return std::nullopt;
  const SourcePtr marker = root_->open(kMarker);
  return marker->read_string(0, std::min<std::uint64_t>(marker->size(), 2 * kVersion2.size()));
}

bool Folder::has_sound_marker() const {
  const std::optional<std::string> marker = read_marker();
  return marker == kVersion1 || marker == kVersion2;
}

void Folder::write_marker() const {
  write_whole(*root_->create(kMarker, Directory::Creation::Replace), kVersion2);
}

IndexPtr Folder::read() const {
  // Whatever goes wrong with an index that is no longer the newest is of no account.
  for (Listing listed = list();; listed = list()) {
    try {
      if (IndexPtr index = read_newest(listed)) return index;
    } catch (const std::runtime_error&) {
      if (list() == listed) throw;
    }
  }
}

/// Null if the listing has been overtaken.
IndexPtr Folder::read_newest(const Listing& listed) const {
  if (listed.indexes.empty()) {
    const IndexPtr index = read_without_index();
    return list_indexes().empty() ? index : nullptr;
  }
  if (!listed.witnesses.empty() && listed.witnesses.back() > listed.indexes.back()) {
    const std::uint64_t lost = listed.witnesses.back();
    throw CorruptError(
        fmt::format("steps/{} is missing, so the store is not whole", index_name(lost)),
        fmt::format("If it is being copied, let that finish. Otherwise restore that file, or "
                    "delete steps/{} to go back to the store as it was before",
                    witness_name(lost)));
  }
  return read_index(listed.indexes.back());
}

/// Null if it is too far behind.
IndexPtr Folder::read_index(std::uint64_t sequence) const {
  const SourcePtr source = steps_->open(index_name(sequence));
  const std::string version = source->version();
  {
    const std::scoped_lock lock(mutex_);
    if (newest_ && newest_->sequence == sequence && !version.empty() && newest_version_ == version)
      return newest_;
  }
  const ProtectedFile file = ProtectedFile::measured(source, static_cast<std::uint32_t>(sequence));
  std::string bytes;
  if (file.size() == 0 || !file.read(0, file.size(), bytes)) {
    throw CorruptError(
        fmt::format("steps/{} has more damage than its parity mends", index_name(sequence)),
        fmt::format("Restore it, or delete it and steps/{} to go back to the store as it was "
                    "before its last change",
                    witness_name(sequence)));
  }
  const auto index = std::make_shared<Index>(parse_index(bytes));
  if (index->sequence != sequence)
    throw CorruptError(fmt::format("steps/{} is misnamed", index_name(sequence)));
  if (!is_believed(sequence, list_indexes())) return nullptr;
  remember(index, version);
  return index;
}

IndexPtr Folder::read_without_index() const {
  const std::optional<std::string> marker = read_marker();
  if (marker == kVersion2) {
    throw CorruptError("the store has no index in steps/, so it is not whole",
                       "If it is being copied, let that finish");
  }
  if (marker && marker != kVersion1) {
    throw FormatError(fmt::format("its file {} is damaged, or of an unknown version", kMarker),
                      "If a newer tensorkeep wrote the store, upgrade tensorkeep");
  }
  return std::make_shared<Index>(Index{.steps = version1::list_steps(*steps_, *packs_)});
}

void Folder::remember(const IndexPtr& index, std::string version) const {
  const std::scoped_lock lock(mutex_);
  newest_ = index;
  newest_version_ = std::move(version);
}

void Folder::require_writable() const {
  if (!root_->guarantees().creates_exclusively) {
    throw PathError(
        "a store is changed by creating a file only if it is absent, which this file system cannot "
        "promise. It can be read here",
        label_of(std::nullopt), std::errc::not_supported);
  }
}

IndexPtr Folder::read_for_writing() const {
  require_writable();
  IndexPtr index = read();
  if (index->sequence == 0) {
    // The index comes before the marker, so that a marker alone means a store that is not whole.
    steps_->make();
    Index first = *index;
    first.sequence = 1;
    create(first);
    if (create(first) && is_believed(1, list_indexes())) {
      steps_->remove(index_name(1));
      throw PathError("its server ignores If-None-Match, so two saves could undo each other",
                      label_of(std::nullopt), std::errc::not_supported);
    }
    is_marked_ = false;
    index = read();
  }
  if (!is_marked_ && read_marker() != kVersion2) write_marker();
  is_marked_ = true;
  return index;
}

/// Returns false if there is such a file, which after a dropped connection may be this very one.
bool Folder::create(const Index& index) const {
  std::string sectors;
  protect(serialize(index), 0, static_cast<std::uint32_t>(index.sequence), sectors);
  try {
    write_whole(*steps_->create(index_name(index.sequence), Directory::Creation::IfAbsent),
                sectors);
    return true;
  } catch (const filesystem_error& error) {
    if (error.code() != std::errc::file_exists) throw;
    return false;
  }
}

Folder::Outcome Folder::outcome_of(const Index& index) const {
  const IndexPtr newest = read();
  if (std::ranges::count(newest->commits, index.commits.back()) > 0) {
    steps_->sync();
    return Outcome::Committed;
  }
  return newest->sequence < index.sequence + kRememberedCommits ? Outcome::Overtaken
                                                                : Outcome::Unknown;
}

Folder::Outcome Folder::publish(const IndexPtr& index) const {
  bool is_created = false;
  try {
    is_created = create(*index);
  } catch (const filesystem_error& error) {
    // Only the answer may have been lost.
    Outcome outcome = Outcome::Unknown;
    after(fmt::format("{}, so the change may or may not be saved", cause_of(error)),
          [&] { outcome = outcome_of(*index); });
    if (outcome != Outcome::Committed) throw;
    return outcome;
  }
  Outcome outcome = Outcome::Committed;
  after("the change may or may not be saved", [&] {
    const Listing listed = list();
    if (!is_created || !is_believed(index->sequence, listed.indexes)) outcome = outcome_of(*index);
    if (outcome == Outcome::Committed) tidy_up(index, listed);
  });
  return outcome;
}

/// The commit stands whatever happens here, and the next one does what is left.
void Folder::tidy_up(const IndexPtr& index, const Listing& listed) const {
  const std::uint64_t own = index->sequence;
  std::vector<std::function<void()>> chores{
      [&] { write_whole(*steps_->create(witness_name(own), Directory::Creation::Replace), ""); }};
  for (const std::uint64_t sequence : listed.indexes) {
    if (sequence == own)
      chores.emplace_back([&] { remember(index, steps_->open(index_name(own))->version()); });
    if (sequence + kKeptIndexes <= own)
      chores.emplace_back([this, sequence] { steps_->remove(index_name(sequence)); });
  }
  for (const std::uint64_t sequence : listed.witnesses) {
    if (sequence < own)
      chores.emplace_back([this, sequence] { steps_->remove(witness_name(sequence)); });
  }
  try {
    parallel_for(chores.size(), worker_count(Access::Latent),
                 [&](std::size_t i, Buffer&) { chores[i](); });
  } catch (const filesystem_error&) {
    return;
  }
}

IndexPtr Folder::commit(IndexPtr start, const Change& change, PackInfos added) const {
  const std::uint64_t nonce = random_number();
  for (IndexPtr before = std::move(start);; before = read()) {
    const auto index = std::make_shared<Index>(*before);
    try {
      if (before->sequence == 0) throw Outdated(label_of(std::nullopt));  // It has been deleted.
      if (!change(*index)) index->sequence = 0;
      if (!name_needed_packs(*index, added)) throw Outdated(label_of(std::nullopt));
    } catch (const std::runtime_error&) {
      remove_freed(*before, *before, added);
      throw;
    }
    if (index->sequence == 0) {
      remove_freed(*before, *before, added);
      return before;
    }
    ++index->sequence;
    index->commits.push_back(nonce);
    if (index->commits.size() > kRememberedCommits) index->commits.erase(index->commits.begin());
    const Outcome outcome = publish(index);
    // They may have been named, dropped and removed since.
    if (outcome == Outcome::Unknown) added.clear();
    if (outcome != Outcome::Committed) continue;
    after("the change is saved, but freeing its space failed",
          [&] { remove_freed(*before, *index, added); });
    return index;
  }
}

void Folder::remove_freed(const Index& before, const Index& after, const PackInfos& added) const {
  std::vector<std::string> names;
  list_pieces_not_in(after, before.packs, names);
  list_pieces_not_in(after, added, names);
  version1::remove_freed(*steps_, *packs_, before, after);
  remove_packs(names);
}

void Folder::remove_packs(const std::vector<std::string>& names) const {
  parallel_for(names.size(), worker_count(Access::Latent),
               [&](std::size_t i, Buffer&) { packs_->remove(names[i]); });
}

const Step& require_step(const Folder& folder, const Index& index,
                         std::optional<std::int64_t> number) {
  if (number == kLatestStep) number.reset();
  if (!number && !index.steps.empty()) return index.steps.back();
  if (const Step* step = number ? index.find(*number) : nullptr) return *step;
  throw PathError(number ? "the store has no such step" : "the store has no steps",
                  folder.label_of(number), std::errc::no_such_file_or_directory);
}

void after(const std::string& done, const std::function<void()>& action) {
  if (done.empty()) return action();
  try {
    with_context([&] { return done; }, action);
  } catch (const filesystem_error& error) {
    throw PathError(fmt::format("{}: {}", done, cause_of(error)), error.path1(),
                    static_cast<std::errc>(error.code().value()));
  }
}

}  // namespace tensorkeep::store
