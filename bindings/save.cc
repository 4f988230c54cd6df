#include "save.h"

#include "conversions.h"
#include "formats/dcp/index_writer.h"
#include "save/plan/stock_plan.h"
#include "save/save.h"

namespace shardkeep::bindings {
namespace {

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
          std::int64_t memory, const Policy& policy, bool is_deduplicated, int copies,
          const Meta& meta) {
  static const auto plans = std::make_shared<PlanCache>();
  SaveOptions options{memory, policy, is_deduplicated, plans, copies};
  if (meta) options.storage_meta = std::make_from_tuple<StorageMeta>(*meta);
  without_gil([&] { new (self) StagedSave(session, store, state, stager, options); });
}

}  // namespace

Save& save_in(nb::handle object) { return nb::cast<StagedSave&>(object).save; }

void bind_save(nb::module_& module) {
  nb::class_<SaveResult>(module, "SaveResult").def("dcp_index", [](const SaveResult& self) {
    return to_bytes(
        without_gil([&] { return build_dcp_index(*self.plan, limits::kTensorBytes).pickle; }));
  });
  using nb::arg;
  nb::class_<StagedSave>(module, "Save")
      .def("__init__", plan, arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg().none(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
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
}

}  // namespace shardkeep::bindings
