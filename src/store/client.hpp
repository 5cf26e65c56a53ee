#pragma once

#include "folders/dcp.hpp"
#include "store/prune.hpp"

namespace tensorkeep::store {

/// One process's dealings with a store. Every member may be called from several threads at once.
struct Client {
  Client(DirectoryPtr root, Retention retention);

  /// Throws if a save of this step would be refused.
  void check(std::int64_t step, const SaveOptions& options) const;

  /// Saves a step, and then applies the retention.
  void save(std::int64_t step, NewValue value, const SaveOptions& options);

  // For a trainer that has its own rules of retention. It says about how many steps those keep, and
  // after each save which to remove.
  void expect_kept(std::size_t count);
  void remove(std::set<std::int64_t> steps);

  // A distributed checkpoint. Each rank writes its shard, and one then commits the step with what
  // they all have returned. That throws Outdated if pruning took a base meanwhile, and then shards
  // that are self-contained will do.
  std::string write_shard(const std::string& name, const Graph& graph, bool is_self_contained);
  void commit_shards(std::int64_t step, dcp::Catalog catalog,
                     const std::vector<std::string>& receipts, const SaveOptions& options);

  std::shared_ptr<const Folder> folder;
  Retention retention;
  Writer writer;

 private:
  void apply_retention(std::int64_t saved_step);
};

/// The part of a distributed checkpoint that says what is in its others.
NewValue catalog_value(dcp::Catalog catalog);

/// Adds metrics to steps, or replaces those of the same names.
void annotate(const Folder& folder, const std::map<std::int64_t, Metrics>& metrics);

/// Removes the steps with higher numbers, and returns those.
std::vector<std::int64_t> discard_after(const Folder& folder, std::int64_t number);

}  // namespace tensorkeep::store
