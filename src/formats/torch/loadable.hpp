#pragma once

#include <string>

#include "tensorkeep/error.hpp"
#include "tensorkeep/value.hpp"

// What a save accepts, a load reads. So a writer runs the reader's own checks before it commits.
namespace tensorkeep {

/// Throws FormatError if a load would refuse the pickle of `root`, whatever the caller trusted.
/// PickleWriter checks the depth, the names and the length as it goes.
void check_loadable(Node& root);

/// Runs a reader's `check` on behalf of a save, for which a refusal is an UnsavableError.
template <class Check>
decltype(auto) as_unsavable(const Check& check) {
  try {
    return check();
  } catch (const FormatError& error) {
    throw UnsavableError("it could not be loaded again: " + error.description());
  }
}

}  // namespace tensorkeep
