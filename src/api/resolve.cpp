#include <charconv>

#include "api/files.hpp"
#include "tensorkeep/io.hpp"
#include "tensorkeep/store.hpp"
#include "tensorkeep/text.hpp"

namespace tensorkeep {
namespace {

Address resolve_path(const std::filesystem::path& path) {
  if (path.empty())
    throw PathError("the name is empty", path, std::errc::no_such_file_or_directory);
  if (!path.has_filename()) return {local_directory(path)};
  return {local_directory(path.parent_path()), path.filename()};
}

Address resolve_url_with(const UrlResolver& resolver, const std::string& url) {
  if (!resolver) {
    throw PathError(
        "it is a URL, and this build of tensorkeep has no drivers for those. The one that pip "
        "installs has",
        without_secrets(url), std::errc::protocol_not_supported);
  }
  const Address address = resolver(url);
  return url.ends_with('/') ? Address{address.as_folder()} : address;
}

std::optional<Address> as_step(const Address& address) {
  const std::optional<StepName> name = split_step(address.name);
  if (!name) return std::nullopt;
  DirectoryPtr folder = Address{address.folder, name->store}.as_folder();
  if (!Store::exists(*folder) || address.folder->status(address.name)) return std::nullopt;
  return Address{std::move(folder), "", name->step};
}

}  // namespace

std::optional<StepName> split_step(const std::string& name) {
  const std::size_t at = name.rfind('@');
  if (at == std::string::npos) return std::nullopt;
  std::int64_t step = kLatestStep;
  const char* end = name.data() + name.size();
  const auto parsed = std::from_chars(name.data() + at + 1, end, step);
  if (!name.ends_with("@latest") && (parsed.ec != std::errc() || parsed.ptr != end))
    return std::nullopt;
  return StepName{name.substr(0, at), step};
}

Address resolve(const std::string& name, const UrlResolver& resolve_url) {
  const Address address = is_url(name) ? resolve_url_with(resolve_url, name) : resolve_path(name);
  return as_step(address).value_or(address);
}

}  // namespace tensorkeep
