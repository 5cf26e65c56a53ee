#include "formats/torch/files.hpp"
#include "support.hpp"

void tensorkeep::fuzz::run(std::string_view input) {
  load_both_ways([&](bool verify) { return read_torch_zip(source_of(input), verify); });
}
