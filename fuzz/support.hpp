#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "formats/registry.hpp"
#include "model/audit.hpp"
#include "tensorkeep/inspect.hpp"
#include "value/compact.hpp"

// A target may refuse its input with one of our errors. Any other exception, a sanitizer's report,
// a hang or a large allocation is a finding.

namespace tensorkeep::fuzz {

/// What each target defines.
void run(std::string_view input);

inline SourcePtr source_of(std::string_view bytes) {
  return storage_source(own(std::string(bytes)));
}

inline void require(bool condition) {
  if (!condition) std::abort();
}

/// Returns whether the action went through.
template <class Action>
bool attempt(const Action& action) {
  try {
    action();
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// Whether reading every element is quick. The limits allow far more than a fuzzer can wait for.
inline bool is_small(Node& root) {
  double bytes = 0;
  for (const StorageUse& use : storages_of(root)) {
    bytes += static_cast<double>(use.storage->size());
    for (const Node* node : use.tensors) bytes += static_cast<double>(node->as<Tensor>()->nbytes());
  }
  return bytes < 1e6;
}

/// What a load does in the core.
inline void load(File file) {
  audit(file.graph);
  if (is_small(file.root())) find_damage(file);
}

/// Checksums stop most mutations at the door, so each input also goes in without them.
template <class Read>
void load_both_ways(const Read& read) {
  for (const bool verify : {true, false})
    attempt([&] { load(read(ReadOptions{.verify = verify})); });
}

}  // namespace tensorkeep::fuzz

// NOLINTNEXTLINE(misc-definitions-in-headers,readability-identifier-naming): one target, one file.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  tensorkeep::fuzz::run({reinterpret_cast<const char*>(data), size});
  return 0;
}
