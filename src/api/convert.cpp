#include "tensorkeep/convert.hpp"

#include "api/files.hpp"
#include "api/model_folder.hpp"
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
std::vector<std::string> write_like(File& file, const Address& from, const Address& to,
                                    const Conversion& conversion, const Output& output) {
  const std::optional<ModelFolder> model =
      means_folder(to, output) ? ModelFolder::at(from, file) : std::nullopt;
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
    report.lost = file.lost;
    report.files = write_like(file, from, to, conversion, output);
    return report;
  });
}

ConversionReport average(const std::vector<Address>& inputs, const Address& to,
                         const Conversion& conversion, const Output& output,
                         const ReadOptions& reading) {
  Conversion selecting = conversion;
  selecting.weights = true;
  selecting.dtype.reset();
  ConversionReport report;
  std::deque<File> files;
  std::vector<std::pair<std::string, const Graph*>> state_dicts;
  for (const Address& input : inputs) {
    File& file = files.emplace_back(open(input, reading));
    report = in_file(input.label(), [&] { return convert(file.graph, selecting); });
    state_dicts.emplace_back(input.label(), &file.graph);
  }
  Graph mean = average(state_dicts, conversion);
  File result{
      .format = files.back().format, .graph = std::move(mean), .metadata = files.back().metadata};
  report.files = write_like(result, inputs.back(), to, conversion, output);
  return report;
}

}  // namespace tensorkeep
