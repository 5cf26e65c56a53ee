#include "formats/safetensors/safetensors.hpp"

#include "formats/safetensors/header.hpp"
#include "support.hpp"

void tensorkeep::fuzz::run(std::string_view input) {
  if (!safetensors::is_start(input)) return;
  load_both_ways(
      [&](const ReadOptions& options) { return read_safetensors(source_of(input), options); });
}
