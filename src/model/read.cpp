#include "tensorkeep/read.hpp"

#include <fmt/format.h>

#include "io/mover.hpp"
#include "model/describe.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/text.hpp"
#include "tensorkeep/walk.hpp"
#include "value/numbers.hpp"
#include "value/overflow.hpp"
#include "value/views.hpp"

namespace tensorkeep {
namespace {

void require_values(const Tensor& tensor) {
  if (!tensor.storage) {
    throw MismatchError(tensor.parts.empty() ? "a meta tensor has no values to read"
                                             : fmt::format("a {} tensor is read part by part",
                                                           name_of(tensor.layout)));
  }
  check_bounds(tensor);
}

}  // namespace

const Tensor& tensor_at(Node& root, std::string_view path) {
  const Node* node = follow_path(root, path);
  if (!node || !node->is<Tensor>()) {
    throw MismatchError(
        node ? fmt::format("{} is {}, not a tensor", in_quotes(path), describe(*node))
             : "there is no " + in_quotes(path));
  }
  return *node->as<Tensor>();
}

void read_all(std::span<const ReadRequest> requests) {
  std::vector<Transfer> transfers;
  for (const auto& [tensor, out] : requests) {
    require_values(*tensor);
    transfers.push_back({row_major(*tensor), out});
  }
  run_transfers(transfers, [&](std::size_t i) {
    return "a tensor of " + dtype_and_shape(*requests[i].tensor);
  });
}

void read(const Tensor& tensor, std::span<std::byte> out) {
  require_values(tensor);
  const std::uint64_t size = row_major(tensor)->size();
  if (out.size() != size) {
    throw MismatchError(fmt::format("a tensor of {} needs {} bytes of memory, not {}",
                                    dtype_and_shape(tensor), size, out.size()));
  }
  const ReadRequest request{&tensor, out.data()};
  read_all({&request, 1});
}

void read_rows(const Tensor& tensor, std::int64_t first, std::int64_t count,
               std::span<std::byte> out) {
  require_values(tensor);
  if (tensor.shape.empty() || info(tensor.dtype).packing > 1 || first < 0 || count < 0 ||
      count > tensor.shape[0] - first) {
    throw MismatchError(fmt::format("a tensor of {} has no {} from row {} on",
                                    dtype_and_shape(tensor), count_of(count, "row"), first));
  }
  Tensor rows = tensor;
  rows.parts.clear();
  rows.shape[0] = count;
  if (count > 0) rows.offset += first * tensor.strides[0];
  read(rows, out);
}

Tensor cast(const Tensor& tensor, DType dtype) {
  require_values(tensor);
  Tensor result = tensor;
  result.parts.clear();
  if (tensor.dtype == dtype) return result;
  if (!is_castable(tensor.dtype) || !is_castable(dtype)) {
    throw MismatchError(fmt::format("a tensor of {} cannot be read as {}", dtype_and_shape(tensor),
                                    info(dtype).name));
  }
  const StoragePtr checked =
      refuse_overflow(row_major(tensor), tensor.dtype, dtype, "it", "Read it as a wider dtype");
  result.storage = cast(checked, tensor.dtype, dtype);
  result.strides = contiguous_strides(tensor.shape);
  result.offset = 0;
  result.negated = false;
  result.dtype = dtype;
  return result;
}

}  // namespace tensorkeep
