#include "save.h"

#include "conversions.h"
#include "engine/catalog.h"
#include "engine/save.h"
#include "format/dcp_index.h"
#include "group/schedule.h"
#include "plan/stock_plan.h"

namespace shardkeep::bindings {
namespace {

using Label = std::optional<std::pair<std::int64_t, std::optional<double>>>;
using Meta = std::optional<std::tuple<std::string, bool, std::string, std::vector<std::string>>>;

/// A Save with its stager, which borrows the Python one.
struct StagedSave {
  StagedSave(Session& session, Store& store, const State& state, nb::handle python_stager,
             const SaveOptions& options)
      : stager(python_stager), save(session, store, state, &stager, options) {}

  PythonStager stager;
  Save save;
};

void plan(StagedSave* self, Session& session, Store& store, const State& state, nb::handle stager,
          std::int64_t memory, bool lenient, bool is_deduplicated, int copies, const Label& label,
          const Meta& meta) {
  static const auto plans = std::make_shared<PlanCache>();
  SaveOptions options{memory, lenient, is_deduplicated, plans, copies};
  if (label) options.label = {label->first, label->second};
  if (meta) options.storage_meta = std::make_from_tuple<StorageMeta>(*meta);
  without_gil([&] { new (self) StagedSave(session, store, state, stager, options); });
}

Schedule::Decision decide(Schedule& self, std::int64_t step, double timeout) {
  const auto end = Clock::system().now() + std::chrono::duration<double>(timeout);
  return self.decide(step, [&] {
    check_signals();
    if (Clock::system().now() < end) return;
    throw Error(concat("the rendezvous store did not answer in ", timeout, " s"), Cause::TimedOut);
  });
}

void bind_manager(const nb::module_& module) {
  nb::enum_<Schedule::Decision>(module, "Decision")
      .value("SKIP", Schedule::Decision::Skip)
      .value("SAVE", Schedule::Decision::Save)
      .value("SAVE_AND_STOP", Schedule::Decision::SaveAndStop);
  nb::class_<Schedule>(module, "Schedule")
      .def(
          "__init__",
          [](Schedule* self, Session& session, Group& group, std::int64_t steps,
             std::int64_t microseconds, const std::vector<int>& signals) {
            without_gil(
                [&] { new (self) Schedule(session, group, {steps, microseconds, signals}); });
          },
          nb::keep_alive<1, 3>())
      .def("decide", decide)
      .def_prop_ro("is_alone", &Schedule::is_alone)
      .def("note_preemption", &Schedule::note_preemption)
      .def("note_save", &Schedule::note_save)
      .def("note_stop", &Schedule::note_stop)
      .def("watch", &Schedule::watch)
      .def("stop_watching", &Schedule::stop_watching);
  nb::class_<Catalog>(module, "Catalog")
      .def("__init__",
           [](Catalog* self, bool is_xla, std::int64_t last, std::int64_t every, std::int64_t best,
              bool is_higher_better) {
             new (self) Catalog(is_xla ? StepStyle::Xla : StepStyle::Own,
                                {last, every, best, is_higher_better, is_xla});
           })
      .def("scan", &Catalog::scan, NoGil())
      .def("admit", &Catalog::admit, nb::arg(), nb::arg().none())
      .def("require_no_rival", &Catalog::require_no_rival, NoGil())
      .def("settle", &Catalog::settle, NoGil())
      .def("note_restored", &Catalog::note_restored)
      .def("note_damaged", &Catalog::note_damaged)
      .def("name_of", &Catalog::name_of)
      .def("steps", &Catalog::steps)
      .def("best_step", &Catalog::best_step);
}

}  // namespace

void bind_save(nb::module_& module) {
  nb::class_<SaveResult>(module, "SaveResult").def("dcp_index", [](const SaveResult& self) {
    return to_bytes(
        without_gil([&] { return build_dcp_index(*self.plan, limits::kTensorBytes).pickle; }));
  });
  using nb::arg;
  nb::class_<StagedSave>(module, "Save")
      .def("__init__", plan, arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg().none(),
           arg().none(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def(
          "take_snapshot",
          [](StagedSave& self, bool overlaps) { return self.save.take_snapshot(overlaps); },
          NoGil())
      .def(
          "finish_snapshot", [](StagedSave& self) { self.save.finish_snapshot(); }, NoGil())
      .def(
          "write_and_commit", [](StagedSave& self) { return self.save.write_and_commit(); },
          NoGil());
  module.def("choose_shard_writers", choose_shard_writers);
  bind_manager(module);
}

}  // namespace shardkeep::bindings
