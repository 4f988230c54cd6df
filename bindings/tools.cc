#include "tools.h"

#include "reports.h"
#include "tools/keys.h"

namespace shardkeep::bindings {
namespace {

using Choice = std::tuple<std::vector<std::string>, std::string, decltype(ExportChoice::renames),
                          std::optional<std::string>, FromRank>;

class Tools {
 public:
  Tools(Session& session, std::int64_t memory, Prefer prefer)
      : context_{&session, &progress_, memory, prefer} {}

  [[nodiscard]] std::pair<std::int64_t, std::int64_t> progress() const {
    return {progress_.done, progress_.total};
  }

  nb::object run(auto tool, const auto&... arguments) {
    return report(without_gil([&] { return tool(context_, arguments...); }));
  }
  nb::object run_on(auto tool, Store& store, const auto&... arguments) {
    return report(without_gil([&] { return tool(context_, store, arguments...); }));
  }
  [[nodiscard]] const ToolContext& context() const { return context_; }
  /// For a step of a run, which is the checkpoint even if a model was exported into its directory.
  void prefer_checkpoint() {
    if (context_.prefer == Prefer::Neither) context_.prefer = Prefer::Checkpoint;
  }

 private:
  Progress progress_;
  ToolContext context_;
};

/// The plain tuples of Fit and TrialResult in _model_trial.py.
using NamedShapes = std::vector<std::pair<std::string, Dims>>;
using PlainFit = std::tuple<std::string, std::vector<std::string>, std::vector<std::string>,
                            NamedShapes, std::string, decltype(ModelFit::ties), bool>;
using PlainTrialResult = std::tuple<std::string, bool, std::vector<PlainFit>>;

TrialResult run_trial(nb::handle trial, const std::string& config, const Shapes& shapes) {
  const nb::gil_scoped_acquire gil;
  nb::list tensors;
  for (const auto& [name, shape] : shapes) tensors.append(nb::make_tuple(to_text(name), shape));
  const auto [obstacle, is_first_named, fits] =
      nb::cast<PlainTrialResult>(trial(to_text(config), tensors));
  TrialResult result{obstacle, is_first_named};
  for (const auto& [architecture, missing, unused, mismatched, error, ties, computes] : fits) {
    const Shapes expected(mismatched.begin(), mismatched.end());
    result.fits.push_back({architecture, missing, unused, expected, error, ties, computes});
  }
  return result;
}

nb::object run_convert(Tools& self, const Stores& parts,
                       const std::tuple<Store*, Store*, nb::bytes>& where, Target target,
                       const Choice& choice, std::optional<std::int64_t> max_shard_bytes,
                       Store* companions, bool overwrites, nb::handle trial) {
  const auto& [excluded, prefix, renames, dtype, from_rank] = choice;
  return self.run(
      convert, parts,
      Destination{std::get<0>(where), std::get<1>(where), from_bytes(std::get<2>(where))},
      ConvertOptions{
          target,
          {excluded, prefix, renames, dtype ? &float_dtype_named(*dtype) : nullptr, from_rank},
          max_shard_bytes,
          companions,
          overwrites,
          [trial](const std::string& config, const Shapes& shapes) {
            return run_trial(trial, config, shapes);
          }});
}

nb::object run_doctor(Tools& self, Store& store, const std::optional<nb::bytes>& path,
                      std::optional<std::int64_t> checkpoint_bytes, std::int64_t trial_bytes) {
  return self.run_on(diagnose, store,
                     DoctorOptions{path ? std::optional(from_bytes(*path)) : std::nullopt,
                                   checkpoint_bytes, trial_bytes});
}

}  // namespace

void bind_tools(nb::module_& module) {
  nb::enum_<Target>(module, "Target")
      .value("HUGGING_FACE", Target::HuggingFace)
      .value("SAFETENSORS", Target::Safetensors)
      .value("TORCH", Target::Torch)
      .value("SHARDKEEP", Target::Shardkeep);

  using nb::arg;
  nb::class_<Tools>(module, "Tools")
      .def(nb::init<Session&, std::int64_t, Prefer>(), nb::keep_alive<1, 2>())
      .def_prop_ro("progress", &Tools::progress)
      .def(
          "inspect",
          [](Tools& self, const Stores& parts, const std::optional<std::string>& pattern,
             bool values, bool statistics) {
            return self.run(inspect, parts, InspectOptions{pattern, values, statistics});
          },
          arg(), arg().none(), arg(), arg())
      .def("list_run", [](Tools& self, Store& root) { return self.run_on(list_run, root); })
      .def(
          "choose_step",
          [](Tools& self, const Stores& roots, const StepChoice& choice) {
            const std::string name = choose_step(self.context(), roots, choice);
            if (!name.empty()) self.prefer_checkpoint();
            return name;
          },
          NoGil())
      .def(
          "pin_steps",
          [](Tools& self, const Stores& roots, const std::vector<std::int64_t>& steps,
             bool is_pinned, bool has_all_hosts) {
            pin_steps(self.context(), roots, steps, is_pinned, has_all_hosts);
          },
          NoGil())
      .def(
          "delete_steps",
          [](Tools& self, const Stores& roots, const std::vector<std::int64_t>& steps,
             bool has_all_hosts) { delete_steps(self.context(), roots, steps, has_all_hosts); },
          NoGil())
      .def("verify", [](Tools& self, const Stores& parts,
                        bool requires_finite) { return self.run(verify, parts, requires_finite); })
      .def("diff",
           [](Tools& self, const Stores& a, const Stores& b, double absolute, double relative,
              bool ignores_dtype, const std::string& prefix_a, const std::string& prefix_b,
              const std::vector<std::string>& excluded) {
             return self.run(
                 diff, a, b,
                 DiffOptions{{absolute, relative}, ignores_dtype, {prefix_a, prefix_b}, excluded});
           })
      .def("convert", run_convert, arg(), arg(), arg(), arg(), arg().none(), arg().none(), arg(),
           arg())
      .def("gc",
           [](Tools& self, const Stores& parts, bool deletes, double least_seconds,
              bool has_all_hosts) {
             const std::chrono::duration<double> age(least_seconds);
             return self.run(collect_garbage, parts,
                             GcOptions{deletes, std::chrono::duration_cast<Clock::Duration>(age),
                                       has_all_hosts});
           })
      .def("repair", [](Tools& self, const Stores& parts, const Stores& backups,
                        bool only_shows) { return self.run(repair, parts, backups, only_shows); })
      .def("doctor", run_doctor, arg(), arg().none(), arg().none(), arg());
  module.def("enclosing_checkpoint", [](const nb::bytes& path) {
    return to_bytes(enclosing_checkpoint(from_bytes(path)));
  });
  module.attr("TOOL_MEMORY") = limits::kToolMemory;
}

}  // namespace shardkeep::bindings
