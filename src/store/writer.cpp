#include "store/writer.hpp"

#include <utility>

namespace tensorkeep::store {

void Writer::avoid(const PackId& id) {
  const std::scoped_lock lock(mutex_);
  avoided_.insert(id);
}

ChainLimits Writer::limits() const {
  const std::scoped_lock lock(mutex_);
  return limits_;
}

void Writer::set_limits(const ChainLimits& limits) {
  const std::scoped_lock lock(mutex_);
  limits_ = limits;
}

void Writer::check(const Index& index, std::int64_t number, const SaveOptions& options) const {
  if (number < 0) throw std::invalid_argument("a step cannot be negative");
  if (!options.overwrite && index.find(number)) {
    throw PathError("the store has this step. Ask for overwrite to replace it",
                    folder_->label_of(number), std::errc::file_exists);
  }
}

IndexPtr Writer::save(std::int64_t number, const NamedValues& parts, const SaveOptions& options,
                      const IsLater& is_later) {
  check({}, number, options);
  for (bool is_self_contained = false;; is_self_contained = true) {
    const IndexPtr index = folder_->read_for_writing();
    check(*index, number, options);
    Step step{.number = number, .metrics = options.metrics};
    PackInfos packs;
    for (const auto& [name, value] : parts) {
      const WrittenPart written = write(*index, name, value, is_self_contained);
      step.parts.push_back(written.part);
      packs[written.part.pack] = written.info;
    }
    try {
      return commit(index, std::move(step), packs, options, is_later);
    } catch (const Outdated&) {
      continue;
    }
  }
}

WrittenPart Writer::write(const Index& index, const std::string& name, const NewValue& value,
                          bool is_self_contained) {
  const OpenPacks known = known_packs();
  const std::vector<const Part*> parts =
      is_self_contained ? std::vector<const Part*>() : recent_parts(index, name, known);
  std::unique_lock lock(mutex_);
  const std::set<PackId> avoided = avoided_;
  lock.unlock();
  try {
    const History history(*folder_, index, parts, known, avoided);
    WrittenPart written = write_part(*folder_, index.sequence, name, value, history, limits());
    remember(written);
    return written;
  } catch (const std::filesystem::filesystem_error&) {
    // A base may have been pruned while it was being read.
    const IndexPtr newest = parts.empty() ? nullptr : folder_->read();
    const auto is_kept = [&](const PackId& id) { return newest->packs.contains(id); };
    const auto is_whole = [&](const Part* part) {
      return std::ranges::all_of(part->needs, is_kept);
    };
    if (std::ranges::all_of(parts, is_whole)) throw;
  }
  return write(index, name, value, true);
}

IndexPtr Writer::commit(const IndexPtr& index, Step step, const PackInfos& packs,
                        const SaveOptions& options, const IsLater& is_later) const {
  step.id = random_number();
  const auto add = [&](Index& next) {
    if (next.find(step)) return false;
    check(next, step.number, options);
    std::erase_if(next.steps, [&](const Step& old) { return old.number == step.number; });
    auto place = next.steps.end();
    while (is_later && place != next.steps.begin() && is_later(*std::prev(place))) --place;
    next.steps.insert(place, step);
    return true;
  };
  return folder_->commit(index, add, packs);
}

OpenPacks Writer::known_packs() const {
  const std::scoped_lock lock(mutex_);
  OpenPacks all;
  for (const auto& [name, parts] : known_) {
    for (const OpenPacks& packs : parts) all.insert(packs.begin(), packs.end());
  }
  return all;
}

void Writer::remember(const WrittenPart& written) {
  OpenPacks dropped;  // Closed after the unlock, since a driver may need a lock of its own.
  const std::scoped_lock lock(mutex_);
  auto& [last, before] = known_[written.part.name];
  dropped = std::exchange(before, std::exchange(last, written.remote_packs));
}

void Writer::forget() {
  decltype(known_) dropped;
  const std::scoped_lock lock(mutex_);
  dropped.swap(known_);
}

}  // namespace tensorkeep::store
