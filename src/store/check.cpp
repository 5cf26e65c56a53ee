#include "store/check.hpp"

#include <utility>

#include <fmt/format.h>

#include "io/parallel.hpp"
#include "store/open_part.hpp"
#include "store/version1/steps.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep::store {
namespace {

void check_version1(const Folder& folder, const Step& step) {
  const Chunked value = version1::open_step(folder.steps(), *folder.packs(), step).value;
  std::vector<std::pair<std::size_t, std::size_t>> chunks;
  for (std::size_t key = 0; key < value.storages.size(); ++key) {
    for (std::size_t index = 0; index < value.storages[key].chunk_count(); ++index)
      chunks.emplace_back(key, index);
  }
  parallel_for(chunks.size(), worker_count(value.access), [&](std::size_t i, Buffer& buffer) {
    const auto [key, index] = chunks[i];
    value.decode(key, index, buffer.take(value.storages[key].chunk_size(index)));
  });
}

/// A file that parity can mend.
struct Mendable {
  std::string name;
  std::string cause;
  std::function<void()> rewrite;
};

/// Up to `count` stripes from `first` on, as the file `name`.
Mendable mendable(const DirectoryPtr& folder, const std::string& subfolder, const std::string& name,
                  std::size_t sectors, const std::function<ProtectedFile()>& open,
                  std::uint64_t first, std::uint64_t count) {
  const auto rewrite = [=] {
    const ProtectedFile file = open();
    const std::uint64_t end = first + std::min(count, file.stripe_count() - first);
    const auto sink = folder->subfolder(subfolder)->create(name, Directory::Creation::Replace);
    sink->reserve(std::min(end * kStripeBytes, protected_size(file.size())) - first * kStripeBytes);
    for (std::uint64_t number = first; number < end; ++number) {
      sink->write((number - first) * kStripeBytes,
                  std::as_bytes(std::span<const char>(file.stripe(number).sectors)));
      InterruptScope::poll();
    }
    sink->commit();
  };
  return {fmt::format("{}/{}", subfolder, name), count_of(sectors, "damaged sector"), rewrite};
}

void find_mendable_packs(const Folder& folder, const Index& index, const Checker& checker,
                         std::vector<Mendable>& found) {
  for (const auto& [id, damage] : checker.packs()) {
    if (!index.packs.contains(id)) continue;
    const PackInfo info = index.packs.at(id);
    const auto open = [&folder, pack = id, info] {
      return open_content(pack, info, pieces_in(folder.packs(), pack));
    };
    for (const auto& [piece, sectors] : damage.mendable) {
      found.push_back(mendable(folder.root(), "packs", piece_name(id, piece), sectors, open,
                               piece * info.piece_stripes,
                               info.piece_stripes > 0 ? info.piece_stripes : UINT64_MAX));
    }
  }
}

void find_mendable_indexes(const Folder& folder, std::vector<Mendable>& found) {
  for (const std::uint64_t sequence : folder.list_indexes()) {
    const auto open = [&folder, sequence] { return folder.open_index(sequence); };
    std::size_t sectors = 0;
    try {
      const ProtectedFile file = open();
      for (std::uint64_t number = 0; number < file.stripe_count(); ++number) {
        if (const Stripe stripe = file.stripe(number); !stripe.is_lost) sectors += stripe.damaged;
      }
    } catch (const std::runtime_error&) {
      if (sequence + kKeptIndexes > folder.read()->sequence) throw;
    }
    if (sectors == 0) continue;
    found.push_back(mendable(folder.root(), "steps", Folder::index_name(sequence), sectors, open, 0,
                             UINT64_MAX));
  }
}

struct Findings {
  std::vector<StepDamage> lost;
  std::vector<Mendable> mendable;
};

Findings examine(const Folder& folder, std::optional<std::int64_t> only_step) {
  const std::vector<std::string> names = folder.packs()->list();
  const IndexPtr index = folder.read();
  const Step* wanted = only_step ? &require_step(folder, *index, only_step) : nullptr;
  if (!wanted) require_whole_index(folder, names, *index);
  Findings findings;
  Checker checker(folder, index);
  for (const Step& step : index->steps) {
    std::string cause = !wanted || wanted == &step ? checker.damage_of(step) : "";
    if (!cause.empty()) findings.lost.push_back({step.number, std::move(cause)});
  }
  find_mendable_packs(folder, *index, checker, findings.mendable);
  find_mendable_indexes(folder, findings.mendable);
  // A new store has its index before its marker.
  if (!index->packs.empty() && !folder.has_sound_marker())
    findings.mendable.push_back({"tensorkeep-store", "damage", [&] { folder.write_marker(); }});
  return findings;
}

}  // namespace

std::string Checker::damage_of(const Step& step) {
  IndexPtr index = index_;
  for (const Step* now = &step; now;) {
    std::exception_ptr failure;
    try {
      if (now->version1) check_version1(folder_, *now);
      for (const Part& part : now->parts) check(*index, part);
      return "";
    } catch (const std::runtime_error&) {
      failure = std::current_exception();
    }
    // Pruning may have moved or removed it.
    const IndexPtr before = std::exchange(index, folder_.read());
    const Step* failed = std::exchange(now, index->find(step));
    if (!now || !std::ranges::equal(now->parts, failed->parts, {}, &Part::pack, &Part::pack))
      continue;
    try {
      std::rethrow_exception(failure);
    } catch (const CorruptError& error) {
      return error.description();
    }
  }
  return "";
}

void Checker::check(const Index& index, const Part& part) {
  std::set<PackId> with_loss;
  for (const PackId& id : part.needs) {
    if (scan(id, index.packs.at(id)).has_loss) with_loss.insert(id);
  }
  const OpenPart opened(folder_, index, part, open_);
  open_ = opened.packs();
  std::string record;
  for (const Link& link : opened.links()) {
    if (with_loss.contains(link.ref.pack))
      link.pack->read(link.record->offset, link.record->size, record);
  }
}

const Checker::PackDamage& Checker::scan(const PackId& id, const PackInfo& info) {
  if (packs_.contains(id)) return packs_.at(id);
  const ProtectedFile content = open_content(id, info, pieces_in(folder_.packs(), id));
  PackDamage damage;
  std::mutex mutex;
  parallel_for(content.stripe_count(), worker_count(content.access()), [&](std::size_t i, Buffer&) {
    Stripe stripe;
    try {
      stripe = content.stripe(i);
    } catch (const CorruptError&) {
      stripe.is_lost = true;  // Its piece is missing, which harms only the steps that read it.
    }
    const std::scoped_lock lock(mutex);
    damage.has_loss |= stripe.is_lost;
    if (!stripe.is_lost && stripe.damaged > 0)
      damage.mendable[i * kStripeBytes / piece_bytes(info)] += stripe.damaged;
  });
  return packs_[id] = std::move(damage);
}

bool has_its_files(const Folder& folder, const Index& index, const Step& step,
                   const std::vector<std::string>& names) {
  // The step may have been saved after the listing.
  const auto is_present = [&](const std::string& name) {
    return std::ranges::binary_search(names, name) || folder.packs()->status(name);
  };
  for (const Part& part : step.parts) {
    for (const PackId& id : part.needs) {
      for (std::size_t piece = 0; piece < piece_count(index.packs.at(id)); ++piece) {
        if (!is_present(piece_name(id, piece))) return false;
      }
    }
  }
  const auto has_pack = [&](const auto& pack) {
    return is_present(version1::pack_name(pack.first));
  };
  return !step.version1 || (step.version1->damage.empty() &&
                            std::ranges::all_of(step.version1->pack_sizes, has_pack));
}

std::optional<std::int64_t> newest_good_step(const Folder& folder, std::int64_t besides) {
  const IndexPtr index = folder.read();
  Checker checker(folder, index);
  for (std::size_t left = index->steps.size(); left > 0; --left) {
    const Step& step = index->steps[left - 1];
    if (step.number != besides && checker.damage_of(step).empty()) return step.number;
  }
  return std::nullopt;
}

void require_whole_index(const Folder& folder, const std::vector<std::string>& names,
                         const Index& index) {
  for (const std::string& name : names) {
    const std::optional<PackId> id = pack_named(name);
    const bool is_of_version1 = index.sequence == 0 && name.ends_with(".pack");
    if (id ? id->born <= index.sequence : !is_of_version1 || !index.steps.empty()) continue;
    CorruptError error(
        fmt::format("packs/{} is newer than anything in steps/, so the store is not whole",
                    printable(name)),
        "If it is being copied, let that finish. Otherwise `tensorkeep copy` its steps to a new "
        "store");
    error.set_file(printable(folder.label_of(std::nullopt)));
    throw CorruptError(error);
  }
}

std::vector<StepDamage> verify(const Folder& folder, std::optional<std::int64_t> only_step) {
  Findings findings = examine(folder, only_step);
  for (const Mendable& file : findings.mendable) {
    findings.lost.push_back(
        {.cause = fmt::format("{} has {}, which costs no step. `tensorkeep repair` mends it",
                              file.name, file.cause),
         .is_repairable = true});
  }
  return findings.lost;
}

RepairReport repair(const Folder& folder) {
  Findings findings = examine(folder, std::nullopt);
  RepairReport report{.lost = std::move(findings.lost)};
  for (const Mendable& file : findings.mendable) {
    file.rewrite();
    report.repaired.push_back(file.name);
  }
  return report;
}

}  // namespace tensorkeep::store
