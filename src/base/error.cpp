#include "tensorkeep/error.hpp"

#include <fmt/format.h>

namespace tensorkeep {
namespace {

std::string joined(std::string_view outer, std::string_view inner) {
  return fmt::format("{}{}{}", outer, outer.empty() || inner.empty() ? "" : ": ", inner);
}

std::string advice_for(const Remedy& remedy) {
  using enum Remedy::Action;
  switch (remedy.action) {
    case ChooseKey:
      return "Choose one by its key, or take them all under dotted names with the key " +
             remedy.detail;
    case UseKey: return "Go on with the key " + remedy.detail;
    case TakeWeights: return "Take its weights with find_weights() first";
    case AllowOverflow: return "Choose a wider dtype, or set allow_overflow";
    case SkipChecksums:
      return "Restore the file from a copy, salvage it, or open it without verifying to take the "
             "values as they are";
    case Salvage:
      return "Copy or download it again, or salvage it to recover the tensors that are whole";
    case ReadTensors: return "named_tensors() lists all that it holds";
    case ReadEachSave: return "Open each through a Source that starts where the last one ended";
    default: return remedy.detail;
  }
}

}  // namespace

Error::Error(std::string cause, Remedy remedy) : runtime_error("") {
  set({.file = "",
       .place = "",
       .cause = std::move(cause),
       .remedy = std::move(remedy),
       .message = ""});
}

std::string Error::description() const { return joined(place(), cause()); }

std::string Error::message(std::string_view advice) const {
  return fmt::format("{}{}{}", joined(file(), description()), advice.empty() ? "" : ". ", advice);
}

void Error::set_file(std::string file) {
  Fields fields = *fields_;
  if (fields.file.empty()) fields.file = std::move(file);
  set(std::move(fields));
}

void Error::add_outer_place(std::string_view place) {
  Fields fields = *fields_;
  fields.place = joined(place, fields.place);
  set(std::move(fields));
}

void Error::set(Fields fields) {
  const auto shared = std::make_shared<Fields>(std::move(fields));
  fields_ = shared;
  shared->message = message(advice_for(remedy()));
}

std::string cause_of(const std::filesystem::filesystem_error& error) {
  const auto* explained = dynamic_cast<const PathError*>(&error);
  return explained ? explained->explanation() : error.code().message();
}

bool is_missing(const std::filesystem::filesystem_error& error) {
  return error.code() == std::errc::no_such_file_or_directory;
}

}  // namespace tensorkeep
