#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// Text for people. Whatever comes from a file must pass through printable() or in_quotes().
namespace tensorkeep {

/// `text` with control characters, invisible characters and invalid UTF-8 as escapes, so that it
/// is safe in a message or on a terminal.
std::string printable(std::string_view text);

/// printable(), cut to a length that suits a message, in single quotes.
std::string in_quotes(std::string_view text);

/// A size in decimal units: "512 B", "4.1 kB".
std::string human_bytes(std::uint64_t bytes);

/// The reverse: "5GB", "500 MiB" or "1000". Throws std::invalid_argument unless it is a byte or
/// more.
std::uint64_t parse_size(std::string_view text);

/// "1 tensor", "2 tensors".
std::string count_of(std::uint64_t count, std::string_view noun);

/// Whether the name starts with a scheme, or a chain of them, as "simplecache::s3://b/k" does.
bool is_url(std::string_view name);

/// A URL without any user, password or query. Any other name stays as it is.
std::string without_secrets(std::string_view name);

}  // namespace tensorkeep
