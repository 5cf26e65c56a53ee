#include "store/codec/record.hpp"

#include "store/codec/dense.hpp"
#include "store/codec/planes.hpp"
#include "store/codec/sparse.hpp"
#include "store/wire.hpp"

namespace tensorkeep::store {
namespace {

/// A record's first byte. Any other is that of byte planes.
constexpr char kDense = 'd';
constexpr char kSparse = 's';

}  // namespace

void encode_whole(ByteSpan chunk, ElementLayout layout, std::string& record) {
  record.clear();
  encode_planes(chunk, {}, layout, record);
  if (record.size() >= chunk.size())
    record.assign(reinterpret_cast<const char*>(chunk.data()), chunk.size());
}

unsigned encode_difference(ByteSpan chunk, ByteSpan base, ElementLayout layout,
                           std::string& record) {
  // Below this, the dense codec's frequencies cost more than they save.
  constexpr std::size_t kLeastDenseWords = 8192;
  const std::size_t words = chunk.size() / layout.width;
  if (layout.is_float() && chunk.size() % layout.width == 0) {
    record = {kSparse, static_cast<char>(layout.width), static_cast<char>(layout.exponent_bits)};
    const std::size_t too_many = words / (words < kLeastDenseWords ? 4 : 20);
    if (const auto changes = encode_sparse(chunk, base, layout, too_many, record)) {
      // As measured: a pass over the base, and then the changes.
      return std::min<unsigned>(4 + 256 * *changes / words, kFullEffort);
    }
    if (words >= kLeastDenseWords) {
      record.front() = kDense;
      encode_dense(chunk, base, layout, record);
      return kFullEffort;
    }
  }
  record.clear();
  encode_planes(chunk, base, layout, record);
  return kFullEffort;
}

void decode_whole(std::string_view record, std::span<std::byte> chunk) {
  if (record.size() != chunk.size()) return decode_planes(record, false, chunk);
  std::ranges::copy(std::as_bytes(std::span(record)), chunk.begin());
}

void apply_difference(std::string_view record, std::span<std::byte> chunk) {
  FieldReader input(record, "a record of the store");
  const char kind = input.fixed<char>();
  if (kind != kDense && kind != kSparse) return decode_planes(record, true, chunk);
  const ElementLayout layout{input.fixed<std::uint8_t>(), input.fixed<std::uint8_t>()};
  input.require(layout.is_float() && layout.is_valid() && chunk.size() % layout.width == 0);
  (kind == kDense ? apply_dense : apply_sparse)(input.rest(), layout, chunk);
}

}  // namespace tensorkeep::store
