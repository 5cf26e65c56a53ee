#include "tensorkeep/convert.hpp"

#include "api/files.hpp"
#include "api/model_folder.hpp"
#include "api/whole_folder.hpp"
#include "model/selector.hpp"
#include "tensorkeep/context.hpp"

namespace tensorkeep {
namespace {

void refuse_to_lose_code(const File& file, const Address& to, const Conversion& conversion) {
  if (file.format == Format::TorchScript && !conversion.weights) {
    throw FormatError("it is a TorchScript archive, whose code cannot be converted",
                      Remedy::Action::TakeWeights);
  }
  if (file.format == Format::Exported && to.name.ends_with(".pt2")) {
    throw FormatError("it is an exported program, of which only the weights can be converted",
                      "Give the result another suffix than .pt2");
  }
}

/// Saves `file`, which came from `from`, and from folder to folder takes the other files along.
std::vector<std::string> write_like(File& file, const Address& from, Address to,
                                    const Conversion& conversion, const Output& output) {
  std::optional<ModelFolder> model = ModelFolder::at(from, file);
  if (model && !to.step && !has_suffix(to.name) && !to.folder->status(to.name))
    to = {to.as_folder()};
  if (!means_folder(to, output)) model.reset();
  if (model) {
    to.as_folder()->make();
    model->require_room_in(*to.as_folder());
  }
  std::vector<std::string> files =
      write_output(file.graph, file.metadata, to, output, model ? model->stem() : "");
  if (!model) return files;
  for (std::string& copied : model->copy_other_files(*to.as_folder(), conversion.dtype))
    files.push_back(std::move(copied));
  return files;
}

}  // namespace

ConversionReport convert(const Address& from, const Address& to, const Conversion& conversion,
                         const Output& output, const ReadOptions& reading) {
  File file = open(from, reading);
  return in_file(from.label(), [&] {
    refuse_to_lose_code(file, to, conversion);
    if (!file.lost.empty() && from.folder->identity() == to.folder->identity() &&
        from.name == to.name) {
      throw FormatError("a salvage would replace the only copy of what it leaves out",
                        "Give the result another name");
    }
    ConversionReport report = convert(file.graph, conversion);
    const std::optional<FolderLayout> layout = folder_layout_of(file.root());
    if (layout && !to.step && (means_folder(to, output) || !has_suffix(to.name))) {
      report.files = write_whole_folder(file.root(), *layout, to.as_folder(), output);
      return report;
    }
    report.lost = file.lost;
    report.files = write_like(file, from, to, conversion, output);
    return report;
  });
}

File open_average(const std::vector<Address>& inputs, const Conversion& conversion,
                  const ReadOptions& reading, ConversionReport& report) {
  std::deque<File> files;
  std::vector<std::pair<std::string, const Graph*>> state_dicts;
  // A rule may be for some of the inputs alone.
  std::vector<std::exception_ptr> slips;
  for (const Address& input : inputs) {
    File& file = files.emplace_back(open(input, reading));
    const auto step = [&](const auto& action) { in_file(input.label(), action); };
    step([&] { convert(file.graph, {.key = conversion.key, .weights = true}); });
    try {
      step([&] { report.skipped = select(file.graph, conversion.selection); });
    } catch (const FormatError&) {
      slips.push_back(std::current_exception());
      step([&] { select(file.graph, conversion.selection, UnusedRules::Ignore); });
    }
    if (!conversion.strip_prefix.empty())
      step([&] {
        select(file.graph, {.rename = {{conversion.strip_prefix, ""}}}, UnusedRules::Ignore);
      });
    state_dicts.emplace_back(input.label(), &file.graph);
  }
  if (!slips.empty() && slips.size() == inputs.size()) std::rethrow_exception(slips.front());
  Graph mean = average(state_dicts, conversion);
  return {
      .format = files.back().format, .graph = std::move(mean), .metadata = files.back().metadata};
}

ConversionReport average(const std::vector<Address>& inputs, const Address& to,
                         const Conversion& conversion, const Output& output,
                         const ReadOptions& reading) {
  ConversionReport report;
  File mean = open_average(inputs, conversion, reading, report);
  report.files = write_like(mean, inputs.back(), to, conversion, output);
  return report;
}

}  // namespace tensorkeep
