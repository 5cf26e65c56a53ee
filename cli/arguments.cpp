#include <filesystem>
#include <map>
#include <string>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include "commands.hpp"
#include "run.hpp"
#include "tensorkeep/text.hpp"
#include "terminal.hpp"

namespace tensorkeep::cli {
namespace {

constexpr const char* kInput =
    "A checkpoint in any format, a model's folder, an index of shards, a distributed checkpoint, "
    "STORE or STORE@STEP, as a path or a URL";

std::string not_empty(const std::string& name) { return name.empty() ? "it is empty" : ""; }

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
    add_average();
    add_store_commands();
    add_import();
    add_copy();
  }

  int run(const std::vector<std::string>& arguments, const UrlResolver& resolve_url) {
    try {
      app_.parse(std::vector(arguments.rbegin(), arguments.rend()));
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? kFine : kFailed;
    }
    for (const std::string& name : inputs_)
      options_.progress.watch(options_.inputs.emplace_back(resolve(name, resolve_url)));
    if (inputs_.empty()) options_.input = resolve(input_, resolve_url);
    if (!other_.empty()) options_.other = resolve(other_, resolve_url);
    const CLI::App* command = app_.get_subcommands().front();
    if (inputs_.empty()) options_.progress.watch(options_.input);
    if (command->get_name() == "diff") options_.progress.watch(options_.other);
    return actions_.at(command)(options_);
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
    Selection& selection = options_.conversion.selection;
    command.add_option("--include", selection.include, "Take only what matches, as in 'encoder.*'")
        ->type_name("GLOB")
        ->allow_extra_args(false);
    command.add_option("--exclude", selection.exclude, "Leave out what matches")
        ->type_name("GLOB")
        ->allow_extra_args(false);
    const auto rename = [&selection](const std::vector<std::string>& rules) {
      for (const std::string& rule : rules) {
        const std::size_t sign = rule.find('=');
        if (sign == std::string::npos)
          throw CLI::ValidationError("--rename-keys", "it must be like old.=new.");
        selection.rename[rule.substr(0, sign)] = rule.substr(sign + 1);
      }
    };
    command
        .add_option_function<std::vector<std::string>>("--rename-keys", rename,
                                                       "Replace the start of keys")
        ->type_name("OLD=NEW")
        ->allow_extra_args(false);
  }

  void add_show() {
    CLI::App& command = add("show", "Print what a checkpoint holds", show,
                            "  tensorkeep show model.pt\n"
                            "  tensorkeep show model.pt --sizes\n"
                            "  tensorkeep show model.safetensors --html report.html");
    command.add_option("FILE", input_, kInput);
    command.add_flag("--all", options_.show.all, "Fold no layers, and hide no settings");
    command.add_flag("--sizes", options_.show.sizes,
                     "Say where the bytes go, in place of the tree");
    command.add_flag("--stats", options_.show.stats,
                     "Add min, max, mean, deviation and NaN and Inf counts");
    const CLI::Option* html =
        command
            .add_option("--html", other_,
                        "Write one self-contained page, to this file or to standard output")
            ->expected(0, 1)
            ->excludes("--json");
    command.callback([this, html] {
      if (input_.empty()) input_ = std::exchange(other_, "");
      if (input_.empty()) throw CLI::RequiredError("FILE");
      // Or a slip in the order of the arguments would overwrite the checkpoint.
      if (!other_.empty() && !other_.ends_with(".html") && !other_.ends_with(".htm")) {
        throw CLI::ValidationError("--html", "the page's name must end with .html");
      }
      options_.html = html->count() > 0;
    });
  }

  void add_verify() {
    add("verify", "Check checkpoints, or all in a folder, and name what is damaged", verify,
        "  tensorkeep verify model.pt\n  tensorkeep verify checkpoint-500/ step-*.pt")
        .add_option("FILE", inputs_, kInput)
        ->required();
  }

  void add_diff() {
    CLI::App& command = add("diff", "Say how two checkpoints differ", diff,
                            "  tensorkeep diff before.pt after.pt\n"
                            "  tensorkeep diff module.pt model.safetensors --weights");
    command.add_option("A", input_, kInput)->required();
    command.add_option("B", other_, "Another")->required()->check(not_empty);
    add_selection(command);
  }

  void add_convert() {
    CLI::App& command =
        add("convert", "Write a checkpoint, or part of one, in another form", convert,
            "  tensorkeep convert module.pt model.safetensors --weights\n"
            "  tensorkeep convert last.ckpt ema.pt --key ema --strip-prefix module.\n"
            "  tensorkeep convert big.pt folder/ --weights --dtype bfloat16 --max-shard-size 5GB");
    command.add_option("IN", input_, kInput)->required();
    add_output(command);
    command.add_flag("--salvage", options_.reading.salvage,
                     "Of a truncated or damaged file, keep the whole tensors and list the rest");
  }

  // The output is named, or leaving it out would overwrite the last input.
  void add_average() {
    CLI::App& command =
        add("average", "Write the mean of the weights of several checkpoints", average,
            "  tensorkeep average a.pt b.pt c.pt --output mean.safetensors\n"
            "  tensorkeep average run@900 run@1000 -o mean.pt --dtype bfloat16");
    command.add_option("IN", inputs_, kInput)->required();
    add_output(command, "-o,--output");
  }

  void add_store_commands() {
    add("log", "List a store's steps, with their metrics and sizes", log, "  tensorkeep log runs/a")
        .add_option("STORE", input_, "A store's folder")
        ->required();

    CLI::App& exporter = add("export", "Write a store's step as a plain file", export_step,
                             "  tensorkeep export runs/a@1000 model.safetensors --weights");
    exporter.add_option("STORE", input_, "STORE@STEP, or STORE for the latest step")->required();
    add_output(exporter);

    CLI::App& pruner =
        add("prune", "Remove a store's steps, and free what no step uses", prune,
            "  tensorkeep prune runs/a --keep-last 3 --keep-best loss,min,2 --dry-run");
    pruner.add_option("STORE", input_, "A store's folder")->required();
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

    add("repair", "Rewrite the damaged files of a store from their parity", repair,
        "  tensorkeep repair runs/a")
        .add_option("STORE", input_, "A store's folder")
        ->required();
  }

  void add_import() {
    CLI::App& command =
        add("import", "Save a run's checkpoints as the steps of a store", import_run,
            "  tensorkeep import output/ runs/a\n"
            "  tensorkeep import step-*.pt s3://bucket/run");
    command
        .add_option(
            "PATHS", inputs_,
            "Files or folders with a step in their names, or a folder of those, and last the store")
        ->required()
        ->expected(2, CLI::detail::expected_max_vector_size);
    command.add_flag("--overwrite", options_.overwrite, "Replace other steps of the same numbers");
    command.callback([this] {
      other_ = inputs_.back();
      inputs_.pop_back();
      if (other_.empty()) throw CLI::ValidationError("PATHS", "the store's name is empty");
    });
  }

  void add_copy() {
    CLI::App& command = add("copy", "Copy steps to another store, sending only what it lacks", copy,
                            "  tensorkeep copy runs/a s3://bucket/a\n"
                            "  tensorkeep copy s3://bucket/a@1000 best");
    command.add_option("FROM", input_, "STORE for all its steps, or STORE@STEP")->required();
    command.add_option("TO", other_, "A store, which is made if need be")
        ->required()
        ->check(not_empty);
    command.add_flag("--overwrite", options_.overwrite, "Replace other steps of the same numbers");
  }

  void add_output(CLI::App& command, const char* name = "OUT") {
    command.add_option(name, other_, "A file, whose suffix picks the format, or a folder")
        ->required()
        ->check(not_empty);
    add_selection(command);
    command.add_option("--strip-prefix", options_.conversion.strip_prefix,
                       "Remove this from the start of keys");
    command.add_option_function<std::string>(
        "--dtype",
        [this](const std::string& name) { options_.conversion.dtype = castable_named(name); },
        "Cast floats, such as to bfloat16");
    command
        .add_flag("--allow-overflow", options_.conversion.allow_overflow,
                  "Let --dtype make a value that is too large infinite, as torch does")
        ->needs("--dtype");
    command
        .add_option_function<std::string>(
            "--format",
            [this](const std::string& name) {
              options_.output.format = name == "torch" ? Format::TorchZip : Format::Safetensors;
            },
            "Whatever the suffix")
        ->check(CLI::IsMember({"torch", "safetensors"}));
    command
        .add_option_function<std::string>(
            "--max-shard-size",
            [this](const std::string& size) { options_.output.max_shard_size = parse_size(size); },
            "Split into files of at most this size, such as 5GB or 500MiB, with an index")
        ->type_name("SIZE");
  }

  CLI::App app_{"Explains PyTorch checkpoints without running their code.", "tensorkeep"};
  Options options_;
  std::string input_;
  std::vector<std::string> inputs_;
  std::string other_;  ///< The second file, the output or the page.
  std::map<const CLI::App*, Action> actions_;
};

std::string advice_for(const Remedy& remedy) {
  using enum Remedy::Action;
  switch (remedy.action) {
    case ChooseKey:
      return "Choose one with --key, or take them all under dotted names with --key " +
             remedy.detail;
    case UseKey: return "To go on, add --key " + remedy.detail;
    case TakeWeights: return "Add --weights";
    case AllowOverflow:
      return "Choose a wider --dtype, or add --allow-overflow to cast it as torch does";
    case SkipChecksums:
    case Salvage:
      return "Restore the file from a copy, or recover the tensors that are whole with `tensorkeep "
             "convert --salvage`";
    case ReadTensors: return "`tensorkeep show` prints what is there";
    case ReadEachSave:
      return "Only `tensorkeep verify` takes such a file. Python reads them one by one from the "
             "open file";
    default: return remedy.detail;
  }
}

int fail(int status, std::string_view message) {
  fmt::print(stderr, "tensorkeep: {}\n", message);
  return status;
}

}  // namespace

int run(const std::vector<std::string>& arguments, const UrlResolver& resolve_url) {
  try {
    return Parser().run(arguments, resolve_url);
  } catch (const Error& error) {
    const bool is_damage = dynamic_cast<const CorruptError*>(&error) != nullptr;
    return fail(is_damage ? kDiffersOrDamaged : kFailed, error.message(advice_for(error.remedy())));
  } catch (const std::filesystem::filesystem_error& error) {
    // Where SIGPIPE is ignored, as it must be for a driver's sockets.
    if (error.code() == std::errc::broken_pipe) return kFailed;
    return fail(kFailed, printable(error.path1().string()) + ": " + cause_of(error));
  } catch (const std::logic_error& error) {
    return fail(kFailed, error.what());
  } catch (const std::bad_alloc&) {
    return fail(kFailed, "there is not enough memory");
  }
}

}  // namespace tensorkeep::cli
