#include "store/wire.hpp"

#include <new>

#include <zstd.h>

namespace tensorkeep::store {

std::string compress_fields(std::string_view fields) {
  std::string frame(ZSTD_compressBound(fields.size()), '\0');
  const std::size_t size =
      ZSTD_compress(frame.data(), frame.size(), fields.data(), fields.size(), 1);
  if (ZSTD_isError(size)) throw std::bad_alloc();
  frame.resize(size);
  return frame;
}

std::string expand_fields(std::string_view frame, const char* what) {
  // Memory follows the frame's size. The chunks of 2 TB of zeros still fit.
  const std::uint64_t most = (std::uint64_t{16} << 20) + 64 * frame.size();
  const FieldReader input(frame, what);
  const std::uint64_t size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  input.require(size <= most);
  std::string fields(size, '\0');
  input.require(ZSTD_decompress(fields.data(), size, frame.data(), frame.size()) == size);
  return fields;
}

}  // namespace tensorkeep::store
