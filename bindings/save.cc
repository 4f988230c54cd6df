#include "save.h"

#include <nanobind/stl/shared_ptr.h>

#include "conversions.h"
#include "formats/dcp/index_writer.h"
#include "save/plan/stock_plan.h"
#include "save/save.h"

namespace shardkeep::bindings {
namespace {

using namespace nb::literals;

/// A Save with its stager. The Python state and stager are borrowed, and not kept alive, so that a
/// background save can let go of them once it has its snapshot.
struct StagedSave {
  StagedSave(Session& session, Store& store, const State& state, nb::handle python_stager,
             const SaveOptions& options)
      : stager(python_stager), save(session, store, state, &stager, options) {}

  PythonStager stager;
  Save save;
};

void bind_save_options(const nb::module_& module) {
  nb::class_<PlanCache>(module, "PlanCache").def(nb::init<>());
  const nb::class_<Stability> opaque(module, "Stability");
  nb::class_<StorageMeta>(module, "StorageMeta")
      .def(nb::init<std::string, bool, std::string, std::vector<std::string>>(), "checkpoint_id"_a,
           "is_path"_a, "save_id"_a, "modules"_a);
  nb::class_<SaveOptions>(module, "SaveOptions")
      .def(
          "__init__",
          [](SaveOptions* self, std::int64_t memory, const Policy& policy, bool is_deduplicated,
             std::shared_ptr<PlanCache> plans, std::optional<Stability> stability, int copies,
             std::optional<StorageMeta> storage_meta) {
            new (self) SaveOptions{.memory = memory,
                                   .policy = policy,
                                   .is_deduplicated = is_deduplicated,
                                   .plans = std::move(plans),
                                   .stability = std::move(stability),
                                   .copies = copies,
                                   .storage_meta = std::move(storage_meta)};
          },
          nb::kw_only(), "memory"_a, "policy"_a, "is_deduplicated"_a, "plans"_a,
          "stability"_a.none(), "copies"_a, "storage_meta"_a.none());
}

}  // namespace

Save& save_in(nb::handle object) { return nb::cast<StagedSave&>(object).save; }

void bind_save(nb::module_& module) {
  bind_save_options(module);
  nb::class_<SaveResult>(module, "SaveResult")
      .def(
          "dcp_index",
          [](const SaveResult& self) {
            return to_bytes(without_gil(
                [&] { return build_dcp_index(*self.plan, limits::kTensorBytes).pickle; }));
          },
          "Builds the pickle of DCP's Metadata for the save, however many pieces it has.");
  nb::class_<StagedSave>(module, "Save", "One save. core/save/save.h describes its steps.")
      .def(
          "__init__",
          [](StagedSave* self, Session& session, Store& store, const State& state,
             nb::handle stager, const SaveOptions& options) {
            without_gil([&] { new (self) StagedSave(session, store, state, stager, options); });
          },
          "session"_a, "store"_a, "state"_a, "stager"_a, "options"_a, nb::keep_alive<1, 2>(),
          nb::keep_alive<1, 3>(),
          "The caller keeps `state` and `stager` alive until the snapshot or the save is finished.")
      .def(
          "take_snapshot",
          [](StagedSave& self, bool overlaps) { return self.save.take_snapshot(overlaps); },
          "overlaps"_a, NoGil())
      .def(
          "finish_snapshot", [](StagedSave& self) { self.save.finish_snapshot(); }, NoGil())
      .def(
          "write_and_commit", [](StagedSave& self) { return self.save.write_and_commit(); },
          NoGil());
  module.def("choose_shard_writers", choose_shard_writers, "states"_a);
}

}  // namespace shardkeep::bindings
