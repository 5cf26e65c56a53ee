#include "store/codec/words.hpp"

#include "tensorkeep/error.hpp"
#include "value/views.hpp"

namespace tensorkeep::store {

ElementLayout element_layout_of(DType dtype) {
  const auto width = static_cast<std::uint8_t>(number_size(dtype));
  switch (dtype) {
    case DType::Float16: return {width, 5};
    case DType::BFloat16:
    case DType::Float32:
    case DType::Complex64: return {width, 8};
    default: return {width};
  }
}

std::uint8_t exponent_quantile(ByteSpan chunk, ElementLayout layout, double share) {
  constexpr std::size_t kSamples = 512;
  const std::size_t count = chunk.size() / layout.width;
  // Odd, so that it does not stay in one column.
  const std::size_t stride = count / kSamples | 1;
  std::array<std::size_t, 256> seen{};
  std::size_t samples = 0;
  for (std::size_t i = 0; i < count; i += stride, ++samples) {
    const std::uint32_t word = layout.width == 2 ? word_at<std::uint16_t>(chunk.data(), i)
                                                 : word_at<std::uint32_t>(chunk.data(), i);
    ++seen[word >> layout.exponent_shift() & layout.exponent_mask()];
  }
  const auto wanted = static_cast<std::size_t>(share * static_cast<double>(samples));
  std::uint8_t exponent = 0;
  for (std::size_t below = seen[0]; below < wanted;) below += seen[++exponent];
  return exponent;
}

void throw_malformed_record() { throw CorruptError("a record of the store is malformed"); }

}  // namespace tensorkeep::store
