#include "io/device.hpp"

#include <atomic>

#include "io/mover.hpp"
#include "io/parallel.hpp"
#include "support.hpp"

namespace tensorkeep::testing {
namespace {

/// Small and large ones in turn, as a model has biases and weights.
std::vector<std::string> contents() {
  std::vector<std::string> all;
  for (std::size_t i = 0; i < 40; ++i) {
    std::string& bytes = all.emplace_back(i % 8 == 7 ? 5 * kChunkBytes + i : 1000 * i, '\0');
    for (std::size_t at = 0; at < bytes.size(); at += 997) bytes[at] = static_cast<char>(at + i);
  }
  return all;
}

std::string no_name(std::size_t /*index*/) { return "it"; }

TEST(Device, ThreadsShareEachDownload) {
  const std::vector<std::string> device = contents();
  std::atomic<int> fetches = 0;
  const auto downloads = std::make_shared<Downloads>(
      [&](const StagedBatch& batch) {
        ++fetches;
        std::string staged(batch.size, '\0');
        for (const StagedPiece& piece : batch.pieces)
          device[piece.storage].copy(staged.data() + piece.at, piece.size, piece.offset);
        return own(std::move(staged));
      },
      Access::Latent);
  std::vector<std::string> host(device.size());
  std::vector<Transfer> transfers;
  for (std::size_t i = 0; i < device.size(); ++i) {
    host[i].resize(device[i].size());
    transfers.push_back(
        {downloads->add(i, device[i].size()), reinterpret_cast<std::byte*>(host[i].data())});
  }
  run_transfers(transfers, no_name);
  EXPECT_TRUE(host == device);
  // One for all of the small ones and two for each large, and few again for a worker that lags.
  EXPECT_LE(fetches, 2 * 11);
}

TEST(Device, UploadsGoInFewBatches) {
  const std::vector<std::string> host = contents();
  std::vector<std::string> device(host.size());
  std::vector<StoragePtr> storages;
  for (const std::string& bytes : host) storages.push_back(own(bytes));
  std::string staged;
  int batches = 0;
  const auto reserve = [&](std::uint64_t size) {
    staged.assign(size, '?');
    return reinterpret_cast<std::byte*>(staged.data());
  };
  const auto send = [&](const StagedBatch& batch) {
    ++batches;
    for (const StagedPiece& piece : batch.pieces) {
      EXPECT_EQ(piece.offset, device[piece.storage].size());
      device[piece.storage].append(staged, piece.at, piece.size);
    }
  };
  upload(storages, {reserve, send}, no_name);
  EXPECT_TRUE(host == device);
  EXPECT_EQ(batches, 4);
}

}  // namespace
}  // namespace tensorkeep::testing
