#include "support.hpp"

// A zip or a tar of checkpoints.
void tensorkeep::fuzz::run(std::string_view input) {
  load_both_ways([&](const ReadOptions& options) { return open(source_of(input), options); });
}
