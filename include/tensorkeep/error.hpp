#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

namespace tensorkeep {

/// What to do about an error. Where that takes an option, each front end names its own.
struct Remedy {
  enum class Action : std::uint8_t {
    Other,          ///< `detail` is the advice itself, or empty if there is none.
    ChooseKey,      ///< Choose one of the keys in the cause, or take all with the key `detail`.
    UseKey,         ///< Go on with the key `detail`.
    TakeWeights,    ///< Work on the state dict, and not on the whole value.
    AllowOverflow,  ///< Cast to a wider dtype, or accept infinities.
    SkipChecksums,  ///< Restore the file, salvage it, or take its values as they are.
    ReadTensors,    ///< Read the tensors one by one.
    ReadEachSave,   ///< Read a file of several saves as a stream.
    Salvage,        ///< Get the file again, or recover the tensors that are whole.
  };

  Remedy() = default;
  Remedy(const char* advice) : detail(advice) {}
  Remedy(std::string advice) : detail(std::move(advice)) {}
  Remedy(Action action, std::string detail = "") : action(action), detail(std::move(detail)) {}

  Action action = Action::Other;
  std::string detail;
};

/// The base of tensorkeep's own errors, whose class is their kind. Failures of the operating system
/// or of a driver are thrown as std::filesystem::filesystem_error instead. Text from a file is
/// escaped in every field.
class Error : public std::runtime_error {
 public:
  explicit Error(std::string cause, Remedy remedy = {});

  /// The file as its user named it, or empty.
  const std::string& file() const { return fields_->file; }
  /// Where in the file, from the outside in, as in "shard 'a.bin': 'fc.weight'". It may be empty.
  const std::string& place() const { return fields_->place; }
  const std::string& cause() const { return fields_->cause; }
  const Remedy& remedy() const { return fields_->remedy; }

  /// "place: cause".
  std::string description() const;
  /// "file: place: cause. advice", for a front end that has worded the remedy.
  std::string message(std::string_view advice) const;
  /// The message, with the remedy in the terms of this library.
  const char* what() const noexcept override { return fields_->message.c_str(); }

  /// For whoever catches the error on its way out, and knows more. The first file stays.
  void set_file(std::string file);
  void add_outer_place(std::string_view place);

 private:
  struct Fields {
    std::string file;
    std::string place;
    std::string cause;
    Remedy remedy;
    std::string message;
  };
  void set(Fields fields);

  std::shared_ptr<const Fields> fields_;  ///< Shared, so that copying an error cannot throw.
};

/// The input is not something that tensorkeep can read, or it is past a stated limit.
class FormatError : public Error {
 public:
  using Error::Error;
};

/// The input has no bytes, as at the end of a stream of saves.
class EmptyError : public FormatError {
 public:
  using FormatError::FormatError;
};

/// The input is a checkpoint, but it is truncated, inconsistent or fails a checksum.
class CorruptError : public Error {
 public:
  using Error::Error;
};

/// What was saved does not fit the module or the memory that it was meant for.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// The value cannot be written. Thrown before the destination is touched.
class UnsavableError : public Error {
 public:
  using Error::Error;
};

/// A failure of the operating system's kind, with a better explanation than its code has.
class PathError : public std::filesystem::filesystem_error {
 public:
  PathError(const std::string& explanation, const std::filesystem::path& path, std::errc code)
      : filesystem_error(explanation, path, std::make_error_code(code)),
        explanation_(std::make_shared<const std::string>(explanation)) {}

  const char* explanation() const { return explanation_->c_str(); }

 private:
  std::shared_ptr<const std::string> explanation_;
};

/// What went wrong, without the path.
std::string cause_of(const std::filesystem::filesystem_error& error);

/// Whether the error says that a file or folder does not exist.
bool is_missing(const std::filesystem::filesystem_error& error);

}  // namespace tensorkeep
