#pragma once

#include "tensorkeep/convert.hpp"

namespace tensorkeep {

/// A folder of the kind that transformers, PEFT or diffusers saves: weights, and files about them.
class ModelFolder {
 public:
  /// None if the address, which has been opened as `file`, is anything else.
  static std::optional<ModelFolder> at(const Address& address, const File& file);

  /// What its library calls the weights, without a suffix. Empty for transformers.
  std::string stem() const;

  /// Copies all but the weights, and returns where to. With `dtype`, the configuration says that.
  std::vector<std::string> copy_other_files(const Directory& to, std::optional<DType> dtype) const;

 private:
  DirectoryPtr folder_;
  std::vector<std::string> names_;
  std::string weights_;
};

}  // namespace tensorkeep
