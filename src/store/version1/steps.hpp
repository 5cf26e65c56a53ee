#pragma once

#include "store/chunked.hpp"
#include "store/new_value.hpp"
#include "tensorkeep/io.hpp"

// The steps that version 1 stored. They stay in their files, and the index lists them beside newer
// ones, which share nothing with them.
namespace tensorkeep::store::version1 {

std::string manifest_name(const Step& step);
std::string pack_name(std::uint64_t pack);

/// By reading every manifest. In the order in which they were saved.
std::vector<Step> list_steps(const Directory& steps, const Directory& packs);

struct OpenStep {
  Chunked value;
  std::uint64_t stored_bytes;
};

/// Throws CorruptError if its manifest is damaged or missing.
OpenStep open_step(const Directory& steps, const Directory& packs, const Step& step);

/// To save it again, in this version.
NewValue as_new_value(const Directory& steps, const Directory& packs, const Step& step);

/// Removes the files that `before` needs and `after` does not.
void remove_freed(const Directory& steps, const Directory& packs, const Index& before,
                  const Index& after);

}  // namespace tensorkeep::store::version1
