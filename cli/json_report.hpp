#pragma once

#include <string>
#include <vector>

#include "api/verify_path.hpp"
#include "inspect/diff.hpp"
#include "inspect/outline.hpp"
#include "inspect/statistics.hpp"
#include "model/convert.hpp"
#include "tensorkeep/file.hpp"
#include "tensorkeep/store.hpp"

// What --json prints. docs/command.md lists the fields.
namespace tensorkeep::cli {

/// `statistics` may be null.
std::string show_json(const File& file, const Outline& outline,
                      const std::vector<Statistics>* statistics);

std::string verify_json(const std::vector<Verdict>& verdicts, bool lists_files);
std::string diff_json(const std::vector<Difference>& differences);
std::string log_json(const std::vector<StepInfo>& steps);
std::string prune_json(const PruneReport& report);
std::string convert_json(const std::vector<std::filesystem::path>& files,
                         const ConversionReport& report);

}  // namespace tensorkeep::cli
