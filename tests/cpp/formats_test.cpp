#include <random>

#include "formats/pickle/latin1.hpp"
#include "formats/pickle/literals.hpp"
#include "formats/torch/pickle.hpp"
#include "inspect/digest.hpp"
#include "report/text.hpp"
#include "support.hpp"
#include "tensorkeep/error.hpp"

namespace tensorkeep::testing {
namespace {

using namespace std::string_literals;

Graph training_state() {
  Graph graph = dict_of({byte_tensor(own("weights"))});
  Node* metadata = graph.add(Dict{{{graph.text("_metadata"), graph.add(Dict{})}}});
  Dict by_number{.ordered = true, .attributes = metadata};
  for (const std::int64_t key : {7L, -3L, 1L << 40}) {
    by_number.pairs.emplace_back(graph.add(key), graph.add(0.5));
  }
  Node* object = graph.add(Object{.construction = Construction::New,
                                  .callee = graph.add(Name{"models", "Outer.Net"}),
                                  .args = graph.add(Tuple{{graph.add(Bytes{"\0\xff"s})}}),
                                  .state = graph.root()});
  Pairs& pairs = graph.root()->as<Dict>()->pairs;
  pairs.emplace_back(graph.text("state"), graph.add(std::move(by_number)));
  pairs.emplace_back(graph.text("object"), object);
  pairs.emplace_back(graph.text("set"), graph.add(Set{{graph.text("b"), graph.add(true)}}));
  return graph;
}

TEST(TorchFile, KeepsKeysOrderAttributesAndCycles) {
  const Graph original = training_state();
  const File file = from_bytes(to_bytes(original));
  const Dict& root = *file.graph.root()->as<Dict>();
  const Dict& state = *root.find("state")->as<Dict>();
  ASSERT_EQ(state.pairs.size(), 3);
  EXPECT_EQ(*state.pairs[1].first->as<std::int64_t>(), -3);
  EXPECT_EQ(*state.pairs[2].first->as<std::int64_t>(), 1L << 40);
  EXPECT_NE(state.attributes->as<Dict>()->find("_metadata"), nullptr);
  const Object& object = *root.find("object")->as<Object>();
  EXPECT_EQ(object.callee_name()->dotted(), "models.Outer.Net");
  EXPECT_EQ(object.state, file.graph.root());
  EXPECT_EQ(digest(*file.graph.root()), digest(*original.root()));
  EXPECT_EQ(to_bytes(file.graph), to_bytes(original));
}

TEST(TorchFile, DamageIsNotCopiedUnderFreshChecksums) {
  std::string bytes = to_bytes(training_state());
  bytes[bytes.find("weights")] ^= 1;
  EXPECT_THROW(to_bytes(from_bytes(bytes).graph), CorruptError);
}

TEST(Pickle, RandomDamageGivesAValueOrOneOfOurErrors) {
  const Graph state = training_state();
  const std::string pickle = write_torch_pickle(*state.root(), storages_of(*state.root())).bytes();
  std::mt19937 random(1);
  int parsed = 0;
  int refused = 0;
  for (int round = 0; round < 10'000; ++round) {
    std::string damaged = pickle;
    for (int i = 0; i <= round % 3; ++i)
      damaged[random() % damaged.size()] = static_cast<char>(random());
    try {
      const SourcePtr source = storage_source(own(damaged));
      Cursor input(*source);
      File file;
      const auto open_storage = [](auto&&...) { return own("weights"); };
      file.graph.set_root(read_torch_pickle(input, file.graph, {.open_storage = open_storage}));
      render_tree(outline_of(file.root()), true, {});
      to_bytes(file.graph);
      ++parsed;
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(parsed, 100);
  EXPECT_GT(refused, 100);
}

TEST(Pickle, Literals) {
  EXPECT_EQ(narrow_integer(parse_decimal("-9223372036854775808")), INT64_MIN);
  EXPECT_EQ(narrow_integer(parse_decimal("9223372036854775808")), std::nullopt);
  EXPECT_THROW(parse_decimal("1x"), CorruptError);
  EXPECT_EQ(parse_raw_unicode("\xe9\\u20ac\\U0001f600"), "é€😀");
  std::string every_byte;
  for (int byte = 0; byte < 256; ++byte) every_byte += static_cast<char>(byte);
  EXPECT_EQ(utf8_to_latin1(latin1_to_utf8(every_byte)), every_byte);
  for (std::size_t at = 0; at < 40; ++at) {
    for (const char* wrong : {"€", "\xc3", "\x80", "\xc4\x80", "\xc3\xc3\x80"})
      EXPECT_EQ(utf8_to_latin1(std::string(40, 'a').insert(at, wrong)), std::nullopt) << at;
  }
}

}  // namespace
}  // namespace tensorkeep::testing
