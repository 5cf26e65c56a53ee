#pragma once

#include "store/writer.hpp"

// Steps that come from elsewhere: another store, or a run's files.
namespace tensorkeep::store {

struct Arrival {
  std::int64_t number = 0;
  std::string label{};  ///< Of its source, for messages.
  Metrics metrics{};
  std::function<NamedValues()> values{};
  std::vector<Hash> digests{};  ///< Of those values, if they are known without reading them.
};

/// Saves those that the store lacks. The latest step stays the latest, unless it is one of these or
/// an arrival has a higher number.
CopyReport receive(const Folder& folder, Writer& writer, std::span<const Arrival> arrivals,
                   bool overwrite);

/// Store::copy_from().
CopyReport copy_steps(const Folder& from, const Folder& to, Writer& writer,
                      std::optional<std::int64_t> only_step, bool overwrite);

}  // namespace tensorkeep::store
