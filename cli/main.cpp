#include <sys/resource.h>

#include <csignal>
#include <exception>
#include <filesystem>
#include <map>
#include <string>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include "base/text.hpp"
#include "commands.hpp"
#include "tensorkeep/error.hpp"
#include "value/numbers.hpp"

namespace tensorkeep::cli {
namespace {

constexpr const char* kInput =
    "A checkpoint in any format, a model's folder, an index of shards, a distributed checkpoint, "
    "STORE or STORE@STEP";

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", TENSORKEEP_VERSION);
    app_.require_subcommand(1);
    app_.footer(
        "Examples:\n"
        "  tensorkeep show model.pt\n"
        "  tensorkeep convert model.pt model.safetensors --weights\n\n"
        "Exit status: 0 fine, 1 differs or damaged, 2 any other failure.");
    add_show();
    add_verify();
    add_diff();
    add_convert();
    add_store_commands();
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? kFine : kFailed;
    }
    return actions_.at(app_.get_subcommands().front())(options_);
  }

 private:
  using Action = int (*)(const Options&);

  CLI::App& add(const char* name, const char* summary, Action action, std::string_view examples) {
    CLI::App& command = *app_.add_subcommand(name, summary);
    command.footer(fmt::format("Examples:\n{}", examples));
    command.add_flag("--json", options_.json, "Print the result as JSON");
    actions_[&command] = action;
    return command;
  }

  void add_selection(CLI::App& command) {
    command.add_flag("--weights", options_.conversion.weights,
                     "Take just the state dict, which needs no class");
    command.add_option("--key", options_.conversion.key, "Take just the part at this dotted path");
  }

  void add_show() {
    CLI::App& command = add("show", "Print what a checkpoint holds", show,
                            "  tensorkeep show model.pt\n"
                            "  tensorkeep show model.pt --sizes\n"
                            "  tensorkeep show model.safetensors --html report.html");
    command.add_option("FILE", options_.path, kInput);
    command.add_flag("--all", options_.all, "Fold no layers, and hide no settings");
    command.add_flag("--sizes", options_.sizes, "Say where the bytes go, in place of the tree");
    command.add_flag("--stats", options_.stats,
                     "Add min, max, mean, deviation and NaN and Inf counts");
    const CLI::Option* html =
        command
            .add_option("--html", page_,
                        "Write one self-contained page, to this file or to standard output")
            ->expected(0, 1)
            ->excludes("--json");
    command.callback([this, html] {
      if (options_.path.empty()) options_.path = std::exchange(page_, "");
      if (options_.path.empty()) throw CLI::RequiredError("FILE");
      // Or a slip in the order of the arguments would overwrite the checkpoint.
      if (!page_.empty() && !page_.ends_with(".html") && !page_.ends_with(".htm")) {
        throw CLI::ValidationError("--html", "the page's name must end with .html");
      }
      if (html->count() > 0) options_.html = page_;
    });
  }

  void add_verify() {
    add("verify", "Check a checkpoint, or all in a folder, and name what is damaged", verify,
        "  tensorkeep verify model.pt\n  tensorkeep verify checkpoint-500/")
        .add_option("FILE", options_.path, kInput)
        ->required();
  }

  void add_diff() {
    CLI::App& command = add("diff", "Say how two checkpoints differ", diff,
                            "  tensorkeep diff before.pt after.pt\n"
                            "  tensorkeep diff module.pt model.safetensors --weights");
    command.add_option("A", options_.path, kInput)->required();
    command.add_option("B", options_.other_path, "Another")->required();
    add_selection(command);
  }

  void add_convert() {
    CLI::App& command =
        add("convert", "Write a checkpoint, or part of one, in another form", convert,
            "  tensorkeep convert module.pt model.safetensors --weights\n"
            "  tensorkeep convert last.ckpt ema.pt --key ema --strip-prefix module.\n"
            "  tensorkeep convert big.pt folder/ --weights --dtype bfloat16 --max-shard-size 5GB");
    command.add_option("IN", options_.path, kInput)->required();
    add_output(command);
  }

  void add_store_commands() {
    add("log", "List a store's steps, with their metrics and sizes", log, "  tensorkeep log runs/a")
        .add_option("STORE", options_.path, "A store's folder")
        ->required();

    CLI::App& exporter = add("export", "Write a store's step as a plain file", export_step,
                             "  tensorkeep export runs/a@1000 model.safetensors --weights");
    exporter.add_option("STORE", options_.path, "STORE@STEP, or STORE for the latest step")
        ->required();
    add_output(exporter);

    CLI::App& pruner =
        add("prune", "Remove a store's steps, and free what no step uses", prune,
            "  tensorkeep prune runs/a --keep-last 3 --keep-best loss,min,2 --dry-run");
    pruner.add_option("STORE", options_.path, "A store's folder")->required();
    pruner
        .add_option("--keep-last", options_.retention.keep_last,
                    "Keep this many of the latest steps")
        ->check(CLI::Range(1, INT32_MAX).description(""));
    using Rule = std::tuple<std::string, std::string, std::uint32_t>;
    const auto keep_best = [this](const Rule& rule) {
      const auto& [metric, goal, count] = rule;
      if (goal != "min" && goal != "max")
        throw CLI::ValidationError("--keep-best", "it must be like loss,min,2");
      options_.retention.keep_best = {metric, goal == "min" ? Goal::Min : Goal::Max, count};
    };
    pruner.add_option_function<Rule>("--keep-best", keep_best, "Also keep the best steps")
        ->delimiter(',')
        ->type_name("METRIC,min|max,N");
    pruner.add_flag("--dry-run", options_.dry_run, "Say what would happen, and change nothing");
  }

  void add_output(CLI::App& command) {
    command
        .add_option("OUT", options_.other_path,
                    "A file, whose suffix picks the format, or a folder")
        ->required();
    add_selection(command);
    command.add_option("--strip-prefix", options_.conversion.strip_prefix,
                       "Remove this from the start of keys");
    command.add_option_function<std::string>(
        "--dtype",
        [this](const std::string& name) { options_.conversion.dtype = float_named(name); },
        "Cast floats, such as to bfloat16");
    command
        .add_flag("--allow-overflow", options_.conversion.allow_overflow,
                  "Let --dtype make a value that is too large infinite, as torch does")
        ->needs("--dtype");
    command.add_option("--format", options_.format, "Whatever the suffix")
        ->check(CLI::IsMember({"torch", "safetensors"}));
    command
        .add_option_function<std::string>(
            "--max-shard-size",
            [this](const std::string& size) { options_.max_shard_size = bytes_in(size); },
            "Split into files of at most this size, such as 5GB or 500MiB, with an index")

        ->type_name("SIZE");
  }

  static std::uint64_t bytes_in(std::string size) {
    const std::map<std::string, double> units{{"b", 1},       {"kb", 1e3},     {"mb", 1e6},
                                              {"gb", 1e9},    {"kib", 0x1p10}, {"mib", 0x1p20},
                                              {"gib", 0x1p30}};
    const bool is_size = CLI::AsNumberWithUnit(units)(size).empty();
    const double bytes = is_size ? std::stod(size) : 0;
    const bool is_sane = bytes >= 1 && bytes < 1e18;
    if (!is_sane) throw CLI::ValidationError("--max-shard-size", "it must be a size, such as 5GB");
    return static_cast<std::uint64_t>(bytes);
  }

  static DType float_named(std::string name) {
    const std::map<std::string, std::string> aliases{{"bf16", "bfloat16"}, {"fp16", "float16"},
                                                     {"f16", "float16"},   {"half", "float16"},
                                                     {"fp32", "float32"},  {"f32", "float32"}};
    if (aliases.contains(name)) name = aliases.at(name);
    const auto dtype = dtype_named(name.substr(name.rfind('.') + 1));
    if (dtype && is_castable(*dtype)) return *dtype;
    std::string names;
    for (const DTypeInfo& known : all_dtypes())
      names += is_castable(known.dtype) ? fmt::format(" {}", known.name) : "";
    throw CLI::ValidationError("--dtype", "it must be one of" + names);
  }

  CLI::App app_{"Explains PyTorch checkpoints without running their code.", "tensorkeep"};
  Options options_;
  std::string page_;
  std::map<const CLI::App*, Action> actions_;
};

int fail(int status, std::string_view message) {
  fmt::print(stderr, "tensorkeep: {}\n", message);
  return status;
}

}  // namespace
}  // namespace tensorkeep::cli

int main(int argc, char** argv) {
  using namespace tensorkeep;
  // A reader that has seen enough, as `head` has, ends the command without a word.
  std::signal(SIGPIPE, SIG_DFL);
  // A distributed checkpoint has a file for each rank, and they are all open at once.
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
  try {
    return cli::Parser().run(argc, argv);
  } catch (const CorruptError& error) {
    return cli::fail(cli::kDiffersOrDamaged, error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    return cli::fail(cli::kFailed, printable(error.path1().string()) + ": " + cause_of(error));
  } catch (const std::exception& error) {
    return cli::fail(cli::kFailed, error.what());
  }
}
