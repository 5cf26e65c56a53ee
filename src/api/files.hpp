#pragma once

#include "formats/registry.hpp"
#include "tensorkeep/convert.hpp"

// What the functions that take an Address have in common.
namespace tensorkeep {

struct StepName {
  std::string store;
  std::int64_t step;  ///< It may be kLatestStep.
};

/// "run@8" and "run/@8" both name a step of the store "run", and so does "run@latest". It does not
/// look whether there is such a store.
std::optional<StepName> split_step(const std::string& name);

/// The file at the address, or null if that is a folder or a step.
SourcePtr open_if_file(const Address& address);

/// The same, but if the file was saved in shards, their index.
SourcePtr open_file_or_its_index(const Address& address);

/// An object store cannot tell the two apart.
[[noreturn]] void throw_missing_or_empty(const Address& folder);

/// Throws unless a file may be written there.
void require_file_address(const Address& address);

/// save(), for a caller that lets the tensors under `root` be compacted in place.
void save_in_place(Node& root, const Address& address, const Metadata& metadata,
                   std::optional<Format> format);

/// The first half of average(): the mean, whose sums are taken as it is read.
File open_average(const std::vector<Address>& inputs, const Conversion& conversion,
                  const ReadOptions& reading, ConversionReport& report);

/// As "model.pt" has, and "Llama-3.2-1B" has not.
bool has_suffix(const std::string& name);

/// Whether an output there is a folder, as convert() takes it.
bool means_folder(const Address& address, const Output& output);

/// Writes to a file or a folder, in shards if asked, and returns the locations of the files. In a
/// folder they are named after `stem`, or else as transformers names a model's.
std::vector<std::string> write_output(Graph& graph, const Metadata& metadata, Address to,
                                      const Output& output, const std::string& stem = "");

}  // namespace tensorkeep
