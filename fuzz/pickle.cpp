#include "formats/torch/pickle.hpp"
#include "support.hpp"
#include "tensorkeep/walk.hpp"

// A torch file's data.pkl, with a storage behind every key.
void tensorkeep::fuzz::run(std::string_view input) {
  const SourcePtr source = source_of(input);
  Cursor cursor(*source);
  attempt([&] {
    Graph graph;
    const auto open_storage = [](const std::string& /*key*/, std::uint64_t size, auto /*count*/) {
      if (size > 1 << 16) throw CorruptError("its record is truncated");
      return own(std::string(size, '\1'));
    };
    graph.set_root(read_torch_pickle(cursor, graph, {.open_storage = open_storage}));
    audit(graph);
    attempt([&] { find_weights(*graph.root()); });
  });
}
