#include "formats/torch/files.hpp"
#include "support.hpp"

void tensorkeep::fuzz::run(std::string_view input) {
  attempt([&] { load(read_pickle_stream(source_of(input), {})); });
}
