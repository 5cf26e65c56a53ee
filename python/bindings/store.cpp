#include "tensorkeep/store.hpp"

#include "api/files.hpp"
#include "bindings.hpp"
#include "store/client.hpp"
#include "value.hpp"

namespace tensorkeep::python {
namespace {

struct PreparedStep {
  std::function<void()> write;
};

void create(Store* self, const Address& address, std::optional<std::size_t> keep_last,
            const std::optional<KeepBest>& keep_best) {
  if (address.step) throw nb::value_error("it names a step of a store, and not a folder");
  without_handlers([&] { return new (self) Store(address.as_folder(), {keep_last, keep_best}); });
}

/// The store's name, and the step or else none for the latest.
std::optional<std::pair<nb::bytes, std::optional<std::int64_t>>> split(const nb::bytes& name) {
  const std::optional<StepName> found = split_step({name.c_str(), name.size()});
  if (!found) return std::nullopt;
  return std::pair(nb::bytes(found->store.data(), found->store.size()),
                   found->step == kLatestStep ? std::nullopt : std::optional(found->step));
}

}  // namespace

void bind_store(nb::module_& module) {
  module.def("split_step", &split, "name"_a, "src/api/files.hpp documents it.");
  nb::enum_<Goal>(module, "Goal").value("MIN", Goal::Min).value("MAX", Goal::Max);
  nb::class_<KeepBest>(module, "KeepBest")
      .def(nb::init<std::string, Goal, std::size_t>(), "metric"_a, "goal"_a, "count"_a);
  nb::class_<PreparedStep>(module, "PreparedStep").def("write", [](const PreparedStep& step) {
    without_handlers(step.write);
  });
  nb::class_<Store>(module, "Store", "include/tensorkeep/store.hpp documents it.")
      .def("__init__", &create, "folder"_a, "keep_last"_a.none(), "keep_best"_a.none())
      .def("save",
           [](Store& store, std::int64_t step, const Value& root, const Metrics& metrics,
              bool overwrite) {
             without_handlers(
                 [&] { store.save(step, root.document->file.graph, {metrics, overwrite}); });
           })
      .def("prepare",
           [](const Store& store, std::int64_t step, const Value& root, const Metrics& metrics,
              bool overwrite) {
             return PreparedStep{without_handlers([&] {
               return store.prepare(step, root.document->file.graph, {metrics, overwrite});
             })};
           })
      .def("check",
           [](const Store& store, std::int64_t step, bool overwrite) {
             without_handlers([&] { store.client()->check(step, {.overwrite = overwrite}); });
           })
      .def(
          "address",
          [](const Store& store, std::optional<std::int64_t> step) {
            const DirectoryPtr root =
                without_handlers([&] { return store.client()->folder->root(); });
            return Address{root, "", step.value_or(kLatestStep)};
          },
          "step"_a.none())
      .def("annotate",
           [](Store& store, std::int64_t step, const Metrics& metrics) {
             without_handlers([&] { store.annotate(step, metrics); });
           })
      .def("discard_after",
           [](Store& store, std::int64_t step) {
             return without_handlers([&] { return store.discard_after(step); });
           })
      .def("remove",
           [](const Store& store, const std::vector<std::int64_t>& steps) {
             without_handlers([&] { store.client()->remove({steps.begin(), steps.end()}); });
           })
      .def("expect_kept",
           [](const Store& store, std::size_t count) {
             without_handlers([&] { store.client()->expect_kept(count); });
           })
      .def("close", [](Store& store) { without_handlers([&] { store.close(); }); })
      .def("steps",
           [](const Store& store) { return without_handlers([&] { return store.steps(); }); })
      .def("log",
           [](const Store& store) -> nb::typed<nb::dict, int, Metrics> {
             nb::dict metrics;
             for (const StepInfo& step : without_handlers([&] { return store.log(); })) {
               if (!step.damage.empty())
                 throw CorruptError("step " + std::to_string(step.step) + ": " + step.damage);
               metrics[nb::int_(step.step)] = step.metrics;
             }
             return metrics;
           })
      .def("best", [](const Store& store, const std::string& metric, Goal goal) {
        return without_handlers([&] { return store.best(metric, goal); });
      });
}

}  // namespace tensorkeep::python
