#include <fstream>
#include <numeric>
#include <thread>

#include "support.hpp"
#include "tensorkeep/tensorkeep.hpp"

namespace tensorkeep::testing {
namespace {

class Api : public InFolder {
 protected:
  Api() : values_(4000 * 1000) { std::iota(values_.begin(), values_.end(), 0); }

  /// "w" is a matrix whose elements count up, and "t" its transpose.
  Graph matrices() const {
    Graph graph;
    Tensor matrix = borrow_tensor(values_, {4000, 1000});
    Node* plain = graph.add(matrix);
    matrix.shape = {1000, 4000};
    matrix.strides = {1, 1000};
    graph.set_root(
        add_dict(graph, {{"w", plain}, {"t", graph.add(matrix)}, {"name", graph.text("m")}}));
    return graph;
  }

  static std::vector<float> rows(const Tensor& tensor, std::int64_t first, std::int64_t count) {
    std::vector<float> out(count * tensor.shape[1]);
    read_rows(tensor, first, count, std::as_writable_bytes(std::span(out)));
    return out;
  }

 private:
  std::vector<float> values_;
};

std::uint64_t bytes_read_from_files() {
  std::string label;
  std::uint64_t count = 0;
  std::ifstream("/proc/self/io") >> label >> count;
  EXPECT_EQ(label, "rchar:");
  return count;
}

TEST_F(Api, RowsComeFromEveryKindOfFile) {
  save(matrices(), folder() / "a.pt");
  save(matrices(), folder() / "a.safetensors");
  Store(folder() / "run").save(3, matrices(), {.background = true});
  for (const char* name : {"a.pt", "a.safetensors", "run", "run@3"}) {
    const File file = open(folder() / name);
    const std::uint64_t before = bytes_read_from_files();
    EXPECT_EQ(rows(tensor_at(file.root(), "w"), 3000, 2)[1001], 3'001'001) << name;
    EXPECT_LT(bytes_read_from_files() - before, 5 * kMiB) << name;
    EXPECT_EQ(rows(tensor_at(file.root(), "t"), 7, 1)[2], 2007) << name;
    EXPECT_EQ(read_as<double>(tensor_at(file.root(), "w")).back(), 3'999'999) << name;
  }
}

TEST_F(Api, ThreadsShareAFileAndAStore) {
  save(matrices(), folder() / "a.pt");
  const File file = open(folder() / "a.pt");
  Store store(folder() / "run", {.keep_last = 2});
  std::vector<std::thread> threads;
  for (const int i : {0, 1, 2}) {
    threads.emplace_back([&, i] {
      EXPECT_EQ(read_as<float>(tensor_at(file.root(), "w"))[i], i);
      store.save(i, file.graph, {.background = i > 0});
      EXPECT_EQ(rows(tensor_at(store.load().root(), "w"), i, 1)[0], 1000 * i);
    });
  }
  for (std::thread& thread : threads) thread.join();
  store.save(3, file.graph);  // Till now, retention may have spared a higher step.
  EXPECT_EQ(store.steps().size(), 2);
}

TEST_F(Api, MisuseIsAnError) {
  const Graph graph = matrices();
  const Tensor& matrix = tensor_at(*graph.root(), "w");
  EXPECT_THROW(tensor_at(*graph.root(), "absent"), MismatchError);
  EXPECT_THROW(tensor_at(*graph.root(), "name"), MismatchError);
  EXPECT_THROW(read_as<std::int64_t>(matrix), MismatchError);
  EXPECT_THROW(read(matrix, {}), MismatchError);
  EXPECT_THROW(rows(matrix, 3999, 2), MismatchError);
  EXPECT_THROW(make_tensor(DType::Float32, {2}, own("abcd")), MismatchError);
  EXPECT_THROW(save(Graph(), folder() / "a.pt"), std::invalid_argument);
  graph.root()->as<Dict>()->find("w")->as<Tensor>()->offset = 1;
  EXPECT_THROW(save(graph, folder() / "a.pt"), CorruptError);
}

TEST(Names, AUrlNeedsADriver) {
  try {
    resolve("s3://me:secret@bucket/model.pt");
    FAIL();
  } catch (const std::filesystem::filesystem_error& error) {
    EXPECT_EQ(error.code(), std::errc::protocol_not_supported);
    EXPECT_EQ(error.path1(), "s3://bucket/model.pt");
  }
}

TEST(Memory, HoldsAFileThatCanBeCheckedAndCompared) {
  const Graph graph = dict_of({byte_tensor(own(std::string(999, 'x')))});
  std::string bytes;
  save(graph, memory_sink(bytes), Format::Safetensors);
  const File copy = open(storage_source(own(bytes)));
  EXPECT_TRUE(diff(*graph.root(), copy.root()).empty());
  EXPECT_EQ(digest(*graph.root()), digest(copy.root()));
  bytes.back() ^= 1;
  EXPECT_EQ(find_damage(open(storage_source(own(bytes)))).size(), 1);
}

}  // namespace
}  // namespace tensorkeep::testing
