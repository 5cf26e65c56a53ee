#include "store/copy.hpp"

#include <fmt/format.h>

#include "store/check.hpp"
#include "store/client.hpp"
#include "store/open_part.hpp"
#include "store/version1/steps.hpp"
#include "tensorkeep/context.hpp"

namespace tensorkeep::store {
namespace {

/// The values of a step, to be saved again. They are read on demand.
NamedValues values_of(const Folder& folder, const Index& index, const Step& step) {
  if (step.version1) return {{"", version1::as_new_value(folder.steps(), *folder.packs(), step)}};
  NamedValues values;
  for (const Part& part : step.parts)
    values.emplace_back(part.name, as_new_value(std::make_shared<OpenPart>(folder, index, part)));
  return values;
}

std::vector<Hash> digests_of(const NamedValues& values) {
  std::vector<Hash> digests;
  for (const auto& [name, value] : values) digests.push_back(digest_of(value));
  return digests;
}

Arrival arrival_of(const Folder& folder, const Index& index, const Step& step) {
  Arrival arrival{step.number, folder.label_of(step.number), step.metrics,
                  [&] { return values_of(folder, index, step); }};
  for (const Part& part : step.parts) arrival.digests.push_back(part.digest);
  return arrival;
}

bool are_equal(const Arrival& one, const Arrival& other) {
  const auto digests = [](const Arrival& arrival) {
    if (!arrival.digests.empty()) return arrival.digests;
    return in_file(arrival.label, [&] { return digests_of(arrival.values()); });
  };
  return digests(one) == digests(other);
}

/// Returns the bytes that it took.
std::uint64_t save(Writer& writer, std::span<const Arrival> arrivals, const Arrival& arrival,
                   bool overwrite) {
  const auto is_later = [&](const Step& step) {
    const auto known = std::ranges::find(arrivals, step.number, &Arrival::number);
    return known == arrivals.end() ? step.number > arrival.number : &*known > &arrival;
  };
  const IndexPtr index =
      writer.save(arrival.number, arrival.values(), {arrival.metrics, overwrite}, is_later);
  std::uint64_t bytes = 0;
  if (const Step* step = index->find(arrival.number)) {
    for (const Part& part : step->parts) bytes += protected_size(index->packs.at(part.pack).size);
  }
  return bytes;
}

}  // namespace

CopyReport receive(const Folder& folder, Writer& writer, std::span<const Arrival> arrivals,
                   bool overwrite) {
  folder.require_writable();
  const IndexPtr index = in_file(folder.label_of(std::nullopt), [&] { return folder.read(); });
  CopyReport report;
  std::vector<const Arrival*> missing;
  std::map<std::int64_t, Metrics> annotations;
  std::vector<std::string> names = folder.packs()->list();
  std::ranges::sort(names);
  Checker checker(folder, index);
  for (const Arrival& arrival : arrivals) {
    const Step* present = index->find(arrival.number);
    const bool is_suspect =
        present && (overwrite || !has_its_files(folder, *index, *present, names));
    const bool is_lost = is_suspect && !checker.damage_of(*present).empty();
    if (is_lost && !overwrite) {
      throw CorruptError(fmt::format("step {} of {} is damaged", arrival.number,
                                     printable(folder.label_of(std::nullopt))),
                         "Ask for overwrite to replace it");
    }
    if (present && !is_lost && are_equal(arrival_of(folder, *index, *present), arrival)) {
      report.present.push_back(arrival.number);
      annotations[arrival.number] = arrival.metrics;
    } else if (present && !overwrite) {
      throw PathError("the store has another step of this number. Ask for overwrite to replace it",
                      folder.label_of(arrival.number), std::errc::file_exists);
    } else {
      missing.push_back(&arrival);
    }
  }
  for (const auto& [id, damage] : checker.packs()) {
    if (damage.has_loss) writer.avoid(id);
  }
  for (const Arrival* arrival : missing) {
    const std::size_t done = report.copied.size();
    after(done > 0 ? fmt::format("after saving {}", count_of(done, "step")) : "", [&] {
      report.bytes +=
          in_file(arrival->label, [&] { return save(writer, arrivals, *arrival, overwrite); });
    });
    report.copied.push_back(arrival->number);
  }
  if (!annotations.empty()) annotate(folder, annotations);
  report.latest = require_step(folder, *folder.read(), std::nullopt).number;
  return report;
}

CopyReport copy_steps(const Folder& from, const Folder& to, Writer& writer,
                      std::optional<std::int64_t> only_step, bool overwrite) {
  const IndexPtr index = in_file(from.label_of(std::nullopt), [&] { return from.read(); });
  const Step& last = require_step(from, *index, only_step);
  std::vector<Arrival> arrivals;
  for (const Step& step : only_step ? std::span(&last, 1) : std::span(index->steps))
    arrivals.push_back(arrival_of(from, *index, step));
  return receive(to, writer, arrivals, overwrite);
}

}  // namespace tensorkeep::store
