#include "store/client.hpp"

#include <bit>
#include <utility>

#include <fmt/format.h>

#include "formats/torch/loadable.hpp"
#include "io/parallel.hpp"
#include "tensorkeep/context.hpp"

namespace tensorkeep::store {
namespace {

/// An index of the one part, which is all that another process needs to commit it. It leaves out
/// what that one knows already: all but the ids of the packs that it builds on.
std::string receipt_for(const WrittenPart& written) {
  Index index{.steps = {{.parts = {written.part}}}};
  for (const PackId& id : written.part.needs) index.packs[id] = {.size = 1};
  index.packs[written.part.pack] = written.info;
  return serialize(index);
}

void require_visible(const Folder& folder, const PackInfos& packs) {
  const std::vector<std::pair<PackId, PackInfo>> all(packs.begin(), packs.end());
  parallel_for(all.size(), worker_count(Access::Latent), [&](std::size_t i, Buffer&) {
    try {
      open_content(all[i].first, all[i].second, pieces_in(folder.packs(), all[i].first));
    } catch (const CorruptError&) {
      if (all[i].first.born < folder.read()->fence) throw Outdated(folder.label_of(std::nullopt));
      throw UnsavableError("the coordinator cannot see what another rank wrote",
                           "All ranks must save to one shared store");
    }
  });
}

}  // namespace

Client::Client(DirectoryPtr root, Retention retention)
    : folder(std::make_shared<Folder>(std::move(root))),
      retention(std::move(retention)),
      writer(folder, ChainLimits::for_retention(this->retention)) {}

void Client::check(std::int64_t step, const SaveOptions& options) const {
  folder->require_writable();
  in_file(folder->label_of(step), [&] { writer.check(*folder->read(), step, options); });
}

void Client::save(std::int64_t step, NewValue value, const SaveOptions& options) {
  in_file(folder->label_of(step), [&] {
    writer.save(step, {{"", std::move(value)}}, options);
    apply_retention(step);
  });
}

void Client::apply_retention(std::int64_t saved_step) {
  if (!retention.keep_last && !retention.keep_best) return;
  after(fmt::format("step {} is saved", saved_step),
        [&] { prune(*folder, writer, {.retention = retention, .saved_step = saved_step}); });
}

void Client::expect_kept(std::size_t count) {
  if (!retention.keep_last && !retention.keep_best)
    writer.set_limits(ChainLimits::for_retention({.keep_last = count}));
}

void Client::remove(std::set<std::int64_t> steps) {
  if (steps.empty()) return;
  in_file(folder->label_of(std::nullopt), [&] {
    after("the step is saved", [&] { prune(*folder, writer, {.unwanted = std::move(steps)}); });
  });
}

std::string Client::write_shard(const std::string& name, const Graph& graph,
                                bool is_self_contained) {
  const NewValue value = flatten(graph);
  return receipt_for(writer.write(*folder->read_for_writing(), name, value, is_self_contained));
}

void Client::commit_shards(std::int64_t step, dcp::Catalog catalog,
                           const std::vector<std::string>& receipts, const SaveOptions& options) {
  Step saved{.number = step, .metrics = options.metrics};
  PackInfos packs;
  for (const std::string& receipt : receipts) {
    const Index described = parse_index(receipt);
    const Part& shard = saved.parts.emplace_back(described.steps.at(0).parts.at(0));
    packs[shard.pack] = described.packs.at(shard.pack);
  }
  require_visible(*folder, packs);
  const IndexPtr index = folder->read_for_writing();
  const WrittenPart written =
      writer.write(*index, dcp::kCatalogName, catalog_value(std::move(catalog)), true);
  saved.parts.push_back(written.part);
  packs[written.part.pack] = written.info;
  writer.commit(index, std::move(saved), packs, options);
  apply_retention(step);
}

NewValue catalog_value(dcp::Catalog catalog) {
  Graph graph;
  const StoragePtr text = own(as_unsavable([&] { return dcp::write_catalog(std::move(catalog)); }));
  graph.set_root(graph.add(dcp::bytes_tensor(text)));
  return flatten(graph);
}

void annotate(const Folder& folder, const std::map<std::int64_t, Metrics>& metrics) {
  const auto change = [&](Index& index) {
    bool has_changed = false;
    for (const auto& [number, values] : metrics) {
      const std::int64_t found = require_step(folder, index, number).number;
      Metrics& stored = std::ranges::find(index.steps, found, &Step::number)->metrics;
      for (const auto& [name, value] : values) {
        const auto [entry, is_new] = stored.try_emplace(name, value);
        has_changed |= is_new || std::bit_cast<std::uint64_t>(std::exchange(
                                     entry->second, value)) != std::bit_cast<std::uint64_t>(value);
      }
    }
    return has_changed;
  };
  // Or a slip would make a store, or change the version of one.
  Index trial = *folder.read();
  if (change(trial)) folder.commit(folder.read_for_writing(), change);
}

std::vector<std::int64_t> discard_after(const Folder& folder, std::int64_t number) {
  const IndexPtr seen = folder.read();
  std::vector<std::int64_t> discarded;
  for (const Step& step : seen->steps) {
    if (step.number > number) discarded.push_back(step.number);
  }
  if (discarded.empty()) return discarded;
  // Not any that is saved meanwhile.
  folder.commit(folder.read_for_writing(), [&](Index& index) {
    return std::erase_if(index.steps, [&](const Step& step) {
             return step.number > number && seen->find(step);
           }) > 0;
  });
  std::ranges::sort(discarded);
  return discarded;
}

}  // namespace tensorkeep::store
