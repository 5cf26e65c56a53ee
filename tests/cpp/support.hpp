#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <string>

#include <gtest/gtest.h>

#include "formats/registry.hpp"
#include "io/mover.hpp"
#include "io/posix/files.hpp"
#include "tensorkeep/inspect.hpp"
#include "value/views.hpp"

namespace tensorkeep::testing {

constexpr std::size_t kMiB = std::size_t{1} << 20;

/// Bytes that are computed as they are read, and so have no address.
class PatternStorage final : public Storage {
 public:
  explicit PatternStorage(std::uint64_t size) : size_(size) {}

  static char at(std::uint64_t offset) { return static_cast<char>(offset * 2654435761U >> 13); }

  std::uint64_t size() const override { return size_; }
  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    ASSERT_LE(offset + out.size(), size_);
    largest_read_ = std::max(largest_read_.load(), out.size());
    for (std::byte& byte : out) byte = static_cast<std::byte>(at(offset++));
  }
  std::size_t largest_read() const { return largest_read_; }

 private:
  std::uint64_t size_;
  mutable std::atomic<std::size_t> largest_read_ = 0;
};

/// A Sink that cannot seek, and fails the test if it is asked to.
class StringSink final : public Sink {
 public:
  explicit StringSink(std::string& committed) : committed_(committed) {}

  bool can_seek() const override { return false; }
  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    ASSERT_EQ(offset, written_.size());
    written_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  void commit() override { committed_ = written_; }

 private:
  std::string& committed_;
  std::string written_;
};

inline Tensor byte_tensor(StoragePtr storage) {
  return {.dtype = DType::UInt8,
          .shape = {static_cast<std::int64_t>(storage->size())},
          .strides = {1},
          .storage = std::move(storage)};
}

/// A dict of tensors named t0, t1 and so on.
inline Graph dict_of(const std::vector<Tensor>& tensors) {
  Graph graph;
  Dict dict;
  for (const Tensor& tensor : tensors) {
    Node* key = graph.text(std::string("t").append(std::to_string(dict.pairs.size())));
    dict.pairs.emplace_back(key, graph.add(tensor));
  }
  graph.set_root(graph.add(std::move(dict)));
  return graph;
}

inline std::string to_bytes(const Graph& graph) {
  std::string bytes;
  write_file(*graph.root(), Format::TorchZip, [&] { return std::make_unique<StringSink>(bytes); });
  return bytes;
}

inline File from_bytes(std::string bytes) {
  return read_file(storage_source(own(std::move(bytes))));
}

inline const Tensor& tensor_at(const File& file, std::string_view key) {
  return *file.graph.root()->as<Dict>()->find(key)->as<Tensor>();
}

/// Gives each test an empty folder.
class InFolder : public ::testing::Test {
 protected:
  InFolder() { std::filesystem::create_directory(folder_); }
  ~InFolder() override { std::filesystem::remove_all(folder_); }

  const std::filesystem::path& folder() const { return folder_; }

 private:
  std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / ("tensorkeep-test-" + std::to_string(::getpid()));
};

/// All of a storage, through the mover.
inline std::string contents(const StoragePtr& storage) {
  std::string bytes(storage->size(), '\0');
  const Transfer transfer{storage, reinterpret_cast<std::byte*>(bytes.data())};
  run_transfers({&transfer, 1}, [](std::size_t) { return "the tensor"; });
  return bytes;
}

}  // namespace tensorkeep::testing
