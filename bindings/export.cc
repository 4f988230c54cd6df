// Binds ModelExport, which core/tools/export/model_export.h describes.
#include "export.h"

#include <nanobind/stl/map.h>

#include "conversions.h"
#include "tools/export/model_export.h"

namespace shardkeep::bindings {
namespace {

/// A ModelExport with its stager. It borrows the Python state and stager, as a save does.
struct StagedExport {
  StagedExport(Session& session, Store& store, const State& state, nb::handle python_stager,
               const ModelExportOptions& options)
      : stager(python_stager), model(session, store, state, &stager, options) {}

  PythonStager stager;
  ModelExport model;
};

void bind_export_arguments(nb::module_& module) {
  using namespace nb::literals;
  using Input = ModelRecord::Input;
  nb::class_<Input>(module, "RecordedInput")
      .def(nb::init<std::string, Dims, int, std::vector<std::string>>(), nb::kw_only(), "name"_a,
           "shape"_a, "tied_to"_a, "float32_under"_a);
  module.def(
      "model_record",
      [](std::string within, bool is_adapter, decltype(ModelRecord::files) files,
         std::vector<Input> inputs, NamedTensors outputs, std::string refusal) {
        return ModelRecord{.within = std::move(within),
                           .is_adapter = is_adapter,
                           .files = std::move(files),
                           .inputs = std::move(inputs),
                           .outputs = std::move(outputs),
                           .refusal = std::move(refusal)}
            .to_note();
      },
      nb::kw_only(), "within"_a, "is_adapter"_a, "files"_a, "inputs"_a, "outputs"_a, "refusal"_a,
      "The note that records a model, as core/tools/convert/model_record.h describes it.");
  nb::class_<ModelExportOptions>(module, "ModelExportOptions")
      .def(
          "__init__",
          [](ModelExportOptions* self, std::int64_t memory, const std::optional<std::string>& dtype,
             std::optional<std::int64_t> max_shard_bytes, bool overwrites,
             const std::string& record, const std::map<std::string, nb::bytes>& files,
             const ConvertOptionNames& names) {
            ModelExportOptions options{.memory = memory,
                                       .dtype = dtype ? &float_dtype_named(*dtype) : nullptr,
                                       .max_shard_bytes = max_shard_bytes,
                                       .overwrites = overwrites,
                                       .record = record,
                                       .names = names};
            for (const auto& [name, contents] : files) options.files[name] = from_bytes(contents);
            new (self) ModelExportOptions(std::move(options));
          },
          nb::kw_only(), "memory"_a, "dtype"_a.none(), "max_shard_bytes"_a.none(), "overwrites"_a,
          "record"_a, "files"_a, "names"_a);
}

}  // namespace

void bind_export(nb::module_& module) {
  using namespace nb::literals;
  bind_export_arguments(module);
  nb::class_<StagedExport>(module, "ModelExport", "One export. It is used as a Save is.")
      .def(
          "__init__",
          [](StagedExport* self, Session& session, Store& store, const State& state,
             nb::handle stager, const ModelExportOptions& options) {
            without_gil([&] { new (self) StagedExport(session, store, state, stager, options); });
          },
          "session"_a, "store"_a, "state"_a, "stager"_a, "options"_a, nb::keep_alive<1, 2>(),
          nb::keep_alive<1, 3>())
      .def(
          "take_snapshot",
          [](StagedExport& self, bool overlaps) { return self.model.take_snapshot(overlaps); },
          "overlaps"_a, NoGil())
      .def(
          "finish_snapshot", [](StagedExport& self) { self.model.finish_snapshot(); }, NoGil())
      .def("write_and_commit", [](StagedExport& self) { self.model.write_and_publish(); }, NoGil());
}

}  // namespace shardkeep::bindings
