#pragma once

#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

namespace tensorkeep {

/// JSON text in ASCII alone, so that it is safe on a terminal. Invalid UTF-8 is replaced.
template <class Json>
std::string dump_json(const Json& value, int indent = -1) {
  return value.dump(indent, ' ', true, nlohmann::json::error_handler_t::replace);
}

inline std::string json_string(std::string_view text) { return dump_json(nlohmann::json(text)); }

}  // namespace tensorkeep
