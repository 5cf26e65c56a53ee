#pragma once

#include <string>

#include "tensorkeep/error.hpp"

namespace tensorkeep {

/// Runs `action`. If it throws one of our errors, puts `place()` in front of the message.
template <class Place, class Action>
decltype(auto) with_context(const Place& place, const Action& action) {
  const auto located = [&](const Error& error) {
    return std::string(place()) + ": " + error.what();
  };
  try {
    return action();
  } catch (const CorruptError& error) {
    throw CorruptError(located(error));
  } catch (const FormatError& error) {
    throw FormatError(located(error));
  } catch (const MismatchError& error) {
    throw MismatchError(located(error));
  } catch (const UnsavableError& error) {
    throw UnsavableError(located(error));
  }
}

}  // namespace tensorkeep
