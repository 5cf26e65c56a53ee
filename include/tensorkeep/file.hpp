#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/error.hpp"
#include "tensorkeep/io.hpp"
#include "tensorkeep/value.hpp"

// Opening and saving files. Errors are those of error.hpp, and their messages name the file.
namespace tensorkeep {

enum class Format : std::uint8_t {
  TorchZip,
  TorchLegacy,
  TorchScript,
  Pickle,
  Safetensors,
  Store,
  Distributed,
  Exported,  ///< A .pt2, of which the weights alone are read.
  Numpy,     ///< An .npy or an .npz.
  Archive,   ///< A zip or tar of several checkpoints.
};

std::string_view name_of(Format format);

/// Safetensors for a name with that suffix, and else the torch format.
Format format_for(std::string_view name);

/// Text that describes a file, as in safetensors' __metadata__.
using Metadata = std::map<std::string, std::string>;

struct NamedStorage {
  std::string name;
  StoragePtr storage;
};

/// A parsed file. Its tensors' storages read on demand. They keep a local file, even if it is
/// replaced or deleted, and may outlive this. Any number of threads may read from it at once.
struct File {
  Format format = Format::TorchZip;
  Graph graph{};
  bool has_checksums = false;
  /// The bytes that the file takes. A stream may hold more after it.
  std::uint64_t size = 0;
  Metadata metadata{};
  std::size_t shards = 0;  ///< How many files it is made of, or 0 if it is just one.
  /// Parts that the value does not need, but that can be verified. One with no name and no bytes
  /// stands for the file's headers and padding.
  std::vector<NamedStorage> unused{};
  /// Differs between two opens of one name if the file was replaced between them, as far as its
  /// driver can tell.
  std::string version{};
  std::optional<std::int64_t> step{};  ///< Of a store.
  std::vector<std::string> lost{};     ///< The paths of the tensors that a salvage left out.

  Node& root() const { return *graph.root(); }
};

struct ReadOptions {
  /// Check whatever is read, now or later, against the checksums that the file has.
  bool verify = true;
  /// Go on past truncation and damage. All data is read and checked at once, and a tensor that is
  /// not whole is left out of the value, and named in File::lost.
  bool salvage = false;
  /// The byte order of a torch zip that does not state its own.
  bool big_endian = false;
  /// The data will be read twice, first to check it. What comes over a network is then kept in a
  /// temporary file, while there is room, and so fetched once.
  bool is_read_twice = false;
};

/// Parses a file of any format, a zip or tar of such files, a model's folder, an index of shards, a
/// distributed checkpoint (merged), a store (at its latest step) or "STORE@STEP". It reads no
/// tensor data, and runs nothing.
File open(const Address& address, const ReadOptions& options);
File open(const Address& address, bool verify = true);
File open(const std::filesystem::path& path, bool verify = true);

/// The same for the bytes of one file, from memory or anywhere else. Of several saves in a row it
/// takes the first, and File::size says where the next one starts.
File open(const SourcePtr& source, const ReadOptions& options);
File open(const SourcePtr& source, bool verify = true);

/// Saves the graph's value as safetensors if `path` ends with ".safetensors", and else in the torch
/// format. The old file is whole until this returns, and then the new one is on disk. Borrowed
/// memory must not change meanwhile.
void save(const Graph& graph, const std::filesystem::path& path, const Metadata& metadata = {});

/// The same to any address but a folder or a step. Without `format`, the name's suffix picks it.
void save(const Graph& graph, const Address& address, const Metadata& metadata = {},
          std::optional<Format> format = std::nullopt);

/// The same to a sink, which it commits. `format` is TorchZip, TorchLegacy or Safetensors.
void save(const Graph& graph, std::unique_ptr<Sink> sink, Format format,
          const Metadata& metadata = {});

}  // namespace tensorkeep
