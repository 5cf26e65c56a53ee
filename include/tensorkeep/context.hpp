#pragma once

#include <string_view>

#include "tensorkeep/error.hpp"
#include "tensorkeep/text.hpp"

// Saying in which file, and where in it, an error arose.
namespace tensorkeep {

/// Runs `action`. If it throws one of our errors, adds `place()` to that.
template <class Place, class Action>
decltype(auto) with_context(const Place& place, const Action& action) {
  try {
    return action();
  } catch (Error& error) {
    error.add_outer_place(place());
    throw;
  }
}

/// The same for the name of the file, which is not escaped yet.
template <class Action>
decltype(auto) in_file(std::string_view file, const Action& action) {
  try {
    return action();
  } catch (Error& error) {
    error.set_file(printable(file));
    throw;
  }
}

}  // namespace tensorkeep
