#include "formats/zipped.hpp"
#include "support.hpp"

void tensorkeep::fuzz::run(std::string_view input) {
  load_both_ways(
      [&](const ReadOptions& options) { return read_zipped(source_of(input), options); });
}
