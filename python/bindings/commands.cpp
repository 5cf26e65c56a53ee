#include "api/files.hpp"
#include "bindings.hpp"
#include "tensorkeep/report.hpp"
#include "tensorkeep/text.hpp"
#include "value.hpp"
#include "value/walk.hpp"

// What the command does, for tk.show, verify, diff, convert and average.
namespace tensorkeep::python {
namespace {

/// The JSON and the text of a result.
using Rendered = std::pair<std::string, std::string>;

Rendered rendered(const ConversionReport& report) {
  return {conversion_json(report), render_conversion(report)};
}

void bind_options(nb::module_& module) {
  nb::class_<Selection>(module, "Selection", "include/tensorkeep/select.hpp documents it.")
      .def(nb::init<std::vector<std::string>, std::vector<std::string>,
                    std::map<std::string, std::string>>(),
           "include"_a, "exclude"_a, "rename"_a)
      .def_prop_ro("is_empty", &Selection::is_empty);
  nb::class_<Conversion>(module, "Conversion", "include/tensorkeep/convert.hpp documents it.")
      .def(
          "__init__",
          [](Conversion* self, std::optional<std::string> key, bool weights, Selection selection,
             const std::optional<std::string>& dtype, bool allow_overflow) {
            new (self)
                Conversion{.key = std::move(key),
                           .weights = weights,
                           .selection = std::move(selection),
                           .dtype = dtype ? std::optional(castable_named(*dtype)) : std::nullopt,
                           .allow_overflow = allow_overflow};
          },
          "key"_a.none(), "weights"_a, "selection"_a, "dtype"_a = nb::none(),
          "allow_overflow"_a = false);
  nb::class_<ShowOptions>(module, "ShowOptions")
      .def(nb::init<bool, bool, bool>(), "all"_a, "sizes"_a, "stats"_a);
}

void bind_reading_commands(nb::module_& module) {
  const auto released = nb::call_guard<WithoutGil>();
  module.def(
      "show_json",
      [](const Value& root, const ShowOptions& options) {
        return file_json(root.document->file, options);
      },
      "root"_a, "options"_a, released);
  module.def(
      "show_text",
      [](const Value& root, const ShowOptions& options) {
        return render_file(root.document->file, options, {});
      },
      "root"_a, "options"_a, released);
  module.def(
      "render_html",
      [](const Value& root, bool with_statistics) {
        return render_html(root.document->file, with_statistics);
      },
      "root"_a, "with_statistics"_a = true, released);
  module.def(
      "render_html_page",
      [](const Value& root, const std::string& title) {
        return render_html_page(root.document->file, title);
      },
      "root"_a, "title"_a, released);
  module.def(
      "verify",
      [](const Address& address) -> Rendered {
        const std::vector<Verdict> verdicts = verify(address);
        return {verdicts_json(verdicts, address.label()),
                render_verdicts(verdicts, address.label(), {})};
      },
      "address"_a, released);
  module.def(
      "diff",
      [](const Value& before, const Value& after, const Selection& selection) -> Rendered {
        Graph first;
        Graph second;
        first.set_root(selection.is_empty() ? before.node : Copier(first).copy(*before.node));
        second.set_root(selection.is_empty() ? after.node : Copier(second).copy(*after.node));
        select_in_both(first, second, selection);
        const std::vector<Difference> differences = diff(*first.root(), *second.root());
        return {differences_json(differences), render_differences(differences, {})};
      },
      "before"_a, "after"_a, "selection"_a, released);
}

void bind_conversions(nb::module_& module) {
  const auto released = nb::call_guard<WithoutGil>();
  module.def(
      "converted",
      [](const Value& root, const Conversion& conversion) {
        Graph graph;
        graph.set_root(Copier(graph).copy(*root.node));
        convert(graph, conversion);
        return root.derive(std::move(graph));
      },
      "root"_a, "conversion"_a, "A copy. No tensor data is read.");
  module.def(
      "convert",
      [](const Address& from, const Address& to, const Conversion& conversion, const Output& output,
         const ReadOptions& reading) {
        return rendered(convert(from, to, conversion, output, reading));
      },
      "source"_a, "destination"_a, "conversion"_a, "output"_a, "reading"_a, released);
  module.def(
      "average",
      [](const std::vector<Address>& inputs, const Address& to, const Conversion& conversion,
         const Output& output, const ReadOptions& reading) {
        return rendered(average(inputs, to, conversion, output, reading));
      },
      "inputs"_a, "destination"_a, "conversion"_a, "output"_a, "reading"_a, released);
  module.def(
      "open_average",
      [](const std::vector<Address>& inputs, const Conversion& conversion,
         const ReadOptions& reading) {
        ConversionReport report;
        return Value::root_of(
            {without_gil([&] { return open_average(inputs, conversion, reading, report); })});
      },
      "inputs"_a, "conversion"_a, "reading"_a);
}

}  // namespace

void bind_commands(nb::module_& module) {
  bind_options(module);
  bind_reading_commands(module);
  bind_conversions(module);
}

}  // namespace tensorkeep::python
