#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorkeep/dtype.hpp"
#include "tensorkeep/storage.hpp"

namespace tensorkeep {

class Node;

using Shape = std::vector<std::int64_t>;

/// How a tensor's elements are held, and which `parts` it has.
enum class Layout : std::uint8_t {
  /// Strides over a storage; a meta tensor has none. A quantized dtype adds the parts scheme,
  /// scale, zero_point and, per channel, axis.
  Strided,
  RawStorage,  ///< A torch storage saved by itself, described as a flat tensor.
  SparseCoo,   ///< indices, values and, if known, is_coalesced.
  SparseCsr,   ///< compressed_indices, plain_indices, values; so do the next three.
  SparseCsc,
  SparseBsr,
  SparseBsc,
  Nested,   ///< buffer, sizes, strides, offsets.
  Jagged,   ///< values, offsets, lengths and the other arguments of torch's NestedTensor.
  Wrapper,  ///< A subclass that keeps its data in its attributes; one part, layout.
  /// Of a dtype that tensorkeep does not know, so that it can be listed and verified but not read.
  /// The parts are dtype, its name, and if it has data, bytes.
  Unknown,
};

/// Whether a tensor stands for a NumPy array, and which version's names its pickle has. Such a one
/// is dense, and alone in its storage.
enum class ArrayKind : std::uint8_t { None, Numpy1, Numpy2 };

/// The name of a layout; torch's own where it has one.
std::string_view name_of(Layout layout);

struct Tensor {
  Layout layout = Layout::Strided;
  DType dtype = DType::Float32;
  bool conjugated = false;  ///< The values are the conjugates of those stored.
  bool negated = false;     ///< The values are the negatives of those stored.
  bool requires_grad = false;
  bool is_parameter = false;
  ArrayKind array = ArrayKind::None;
  Shape shape{};
  Shape strides{};          ///< In elements.
  std::int64_t offset = 0;  ///< In elements.
  StoragePtr storage{};     ///< Shared by tied tensors and views.
  std::string device = "cpu";
  std::vector<std::pair<std::string, Node*>> parts{};
  Node* type = nullptr;        ///< The Name of a subclass, or null.
  Node* attributes = nullptr;  ///< The instance's pickled state, or null.

  bool is_array() const { return array != ArrayKind::None; }

  /// The part called `name`, or null.
  Node* part(std::string_view name) const;

  /// The product of the shape.
  std::uint64_t numel() const;

  /// The bytes of all elements, or of all parts: what a compact copy would take.
  std::uint64_t nbytes() const;

  /// The storage bytes from the first element to the end of the last.
  std::uint64_t extent() const;

  /// Whether the elements fill their extent exactly once, in any order of dimensions.
  bool is_dense() const;
};

/// Whether it is nothing but the elements in its storage, so that they can be read into any memory.
/// Any other tensor can only be rebuilt whole, by torch.
bool is_plain(const Tensor& tensor);

/// Along one dimension: `count` entries, from `first` on, `step` apart.
struct Range {
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t step = 1;
};

/// A view of part of a plain tensor, with a range for each of its first dimensions. Reading it
/// touches only what it covers. Throws MismatchError if a range lies outside the shape.
Tensor part_of(const Tensor& tensor, const std::vector<Range>& ranges);

/// The name of its dtype, also if that is unknown. It is not escaped.
std::string_view dtype_name(const Tensor& tensor);

/// The strides of a row-major tensor.
Shape contiguous_strides(const Shape& shape);

/// Throws CorruptError unless the sizes are sane and every element lies inside the storage.
/// The other functions on tensors assume that this holds.
void check_bounds(const Tensor& tensor);

}  // namespace tensorkeep
