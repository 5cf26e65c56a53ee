#pragma once

#include "gil.hpp"

namespace tensorkeep::python {

/// Throws the core's form of what a driver raised, so that the core can tell a missing file from
/// any other failure. Whatever is neither an OSError nor one of ours is rethrown as it is.
[[noreturn]] void rethrow_for_core(const nb::python_error& error);

/// Calls into a driver, from a thread that does not hold the GIL.
template <class Call>
decltype(auto) call_driver(const Call& call) {
  const nb::gil_scoped_acquire gil;
  try {
    return call();
  } catch (const nb::python_error& error) {
    rethrow_for_core(error);
  }
}

}  // namespace tensorkeep::python
