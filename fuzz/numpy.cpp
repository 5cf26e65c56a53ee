#include "formats/numpy/numpy.hpp"

#include "formats/zipped.hpp"
#include "support.hpp"

// An .npy or an .npz.
void tensorkeep::fuzz::run(std::string_view input) {
  if (!starts_as_npy(input) && !starts_as_zip(input)) return;
  const auto read = starts_as_npy(input) ? read_npy : read_zipped;
  load_both_ways([&](const ReadOptions& options) { return read(source_of(input), options); });
}
