#pragma once

#include <optional>
#include <string>

#include "tensorkeep/file.hpp"

// A trainer's folder as one value: a dict from the path of each file to its content. A checkpoint
// is there as its value. Any other file is there as bytes, or if it is large as a tensor of bytes.
namespace tensorkeep {

struct FolderLayout {
  std::map<std::string, Metadata> checkpoints{};  ///< The files that are there as values.
  std::string model{};                            ///< The one with the weights, if that is known.
};

/// `files` with the layout in front of them.
Node* folder_value(Graph& graph, Dict files, const FolderLayout& layout);

/// None unless the value is such a dict.
std::optional<FolderLayout> folder_layout_of(const Node& value);

}  // namespace tensorkeep
