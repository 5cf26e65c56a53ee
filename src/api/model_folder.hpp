#pragma once

#include "tensorkeep/convert.hpp"

namespace tensorkeep {

/// What PEFT or diffusers calls its weights, if this file is some of them, and else nothing.
std::string stem_of_weights(const std::string& name);

/// A folder of the kind that transformers, PEFT or diffusers saves: weights, and files about them.
class ModelFolder {
 public:
  /// None if the address, which has been opened as `file`, is anything else.
  static std::optional<ModelFolder> at(const Address& address, const File& file);

  /// What its library calls the weights, without a suffix. Empty for transformers.
  std::string stem() const;

  /// Copies all but the weights, and returns where to. With `dtype`, the configuration says that.
  std::vector<std::string> copy_other_files(const Directory& to, std::optional<DType> dtype) const;

  /// Throws if a folder that holds no model has files of its own which a copy would replace.
  void require_room_in(const Directory& to) const;

 private:
  DirectoryPtr folder_;
  std::vector<std::string> names_;
  std::string weights_;
};

}  // namespace tensorkeep
