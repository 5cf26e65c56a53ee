#include <sched.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "io/file_plan.hpp"
#include "io/parallel.hpp"
#include "io/source_storage.hpp"
#include "support.hpp"
#include "tensorkeep/error.hpp"

namespace tensorkeep::testing {
namespace {

namespace fs = std::filesystem;

class CountingSource final : public Source {
 public:
  explicit CountingSource(std::string bytes) : bytes_(std::move(bytes)) {}
  std::uint64_t size() const override { return bytes_.size(); }
  std::size_t requests() const { return requests_; }

 private:
  std::size_t read_some(std::uint64_t offset, std::span<std::byte> out) const override {
    ++requests_;
    return bytes_.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
  }

  std::string bytes_;
  mutable std::atomic<std::size_t> requests_ = 0;
};

TEST(Workers, FollowTheCpusAndTheCap) {
  unsigned on_one_cpu = 0;
  std::thread([&] {
    cpu_set_t one{};
    CPU_SET(::sched_getcpu(), &one);
    ::sched_setaffinity(0, sizeof one, &one);
    on_one_cpu = worker_count(Access::Parallel);
  }).join();
  EXPECT_EQ(on_one_cpu, 1);
  EXPECT_EQ(worker_count(Access::Latent), 8);
  ::setenv("TENSORKEEP_THREADS", "3", 1);
  EXPECT_EQ(worker_count(Access::Latent), 3);
  ::unsetenv("TENSORKEEP_THREADS");
}

TEST(Checksum, MatchesTheStandardAndJoins) {
  EXPECT_EQ(crc32("123456789"), 0xCBF43926);
  EXPECT_EQ(crc32_join(crc32("1234"), crc32("56789"), 5), 0xCBF43926);
}

TEST(SourceStorage, VerifiesWhatReadsLeftOut) {
  const auto storage_of = [](const std::string& bytes) {
    const Checksums checksums{4, {crc32("abcd"), crc32("efgh")}};
    return SourceStorage(storage_source(own(bytes)), [] { return 0; }, 8, checksums);
  };
  std::array<std::byte, 2> out{};
  const SourceStorage damaged = storage_of("abcdefgX");
  damaged.read(1, out);
  damaged.read(0, out);
  EXPECT_NO_THROW(damaged.verify());
  damaged.read(3, out);
  EXPECT_THROW(damaged.verify(), CorruptError);
  EXPECT_THROW(damaged.verify(), CorruptError);
  EXPECT_NO_THROW(damaged.verify_range(0, 4));
}

TEST(Mover, ReadsInLargeRequests) {
  std::vector<Tensor> tensors(3000, byte_tensor(own("small")));
  for (Tensor& tensor : tensors) tensor.storage = own("small");
  tensors.push_back(byte_tensor(std::make_shared<PatternStorage>(16 * kMiB)));
  const auto source = std::make_shared<CountingSource>(to_bytes(dict_of(tensors)));

  const File file = read_file(source);
  std::vector<Transfer> transfers;
  for (const auto& pair : file.graph.root()->as<Dict>()->pairs) {
    transfers.push_back({pair.second->as<Tensor>()->storage});
  }
  run_transfers(transfers, [](std::size_t) { return ""; });
  EXPECT_LT(source->requests(), 25);
}

TEST(FilePlan, AFailedWorkerReleasesTheOthers) {
  class Failing final : public Storage {
    std::uint64_t size() const override { return 40 * kMiB; }
    void read(std::uint64_t offset, std::span<std::byte> /*out*/) const override {
      if (offset == kChunkBytes) throw CorruptError("unreadable");
    }
  };
  class Discarding final : public Sink {
    bool can_seek() const override { return true; }
    void write(std::uint64_t /*offset*/, std::span<const std::byte> /*bytes*/) override {}
    void commit() override {}
  };
  FilePlan plan;
  plan.append_payload(std::make_shared<Failing>());
  Discarding sink;
  EXPECT_THROW(plan.write(sink), CorruptError);
}

class OnDisk : public InFolder {
 protected:
  fs::path path() const { return folder() / "value.pt"; }
  std::string on_disk() const { return open_source(path())->read_string(0, fs::file_size(path())); }
  auto files() const { return std::distance(fs::directory_iterator(folder()), {}); }
};

TEST_F(OnDisk, NothingChangesWithoutACommit) {
  std::ofstream(path()) << "old";
  const std::string_view text = "new!";
  open_sink(path())->write(0, std::as_bytes(std::span(text)));
  EXPECT_EQ(on_disk(), "old");
  EXPECT_EQ(files(), 1);

  const auto sink = open_sink(path());
  sink->write(0, std::as_bytes(std::span(text)));
  EXPECT_EQ(on_disk(), "old");
  sink->commit();
  EXPECT_EQ(on_disk(), "new!");
  EXPECT_EQ(files(), 1);
}

TEST_F(OnDisk, AStorageWithoutAnAddressReachesAnySinkInBoundedPieces) {
  // Large enough for direct I/O, and of no round size.
  const auto large = std::make_shared<PatternStorage>(35 * kMiB + 123);
  const Graph graph = dict_of({byte_tensor(own("first")), byte_tensor(large)});
  write_file(*graph.root(), Format::TorchZip, [&] { return open_sink(path()); });
  EXPECT_LE(large->largest_read(), kChunkBytes);

  const File file = read_file(open_source(path()));
  EXPECT_TRUE(contents(tensor_at(file, "t1").storage) == contents(large));
  EXPECT_TRUE(on_disk() == to_bytes(graph));
}

}  // namespace
}  // namespace tensorkeep::testing
