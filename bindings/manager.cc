// The bindings of the Manager. python/shardkeep/_manager/run.py has the objects that it calls back.
#include "manager.h"

#include <nanobind/stl/shared_ptr.h>

#include "conversions.h"
#include "errors.h"
#include "manager/manager.h"
#include "manager/step_directory.h"
#include "manager/worker_signals.h"
#include "pending.h"
#include "save.h"

namespace shardkeep::bindings {
namespace {

/// A Python object that C++ functions can share, and any thread may drop.
using Shared = std::shared_ptr<const Held>;

Shared share(nb::object object) { return std::make_shared<const Held>(std::move(object)); }

/// What Python's thread is given to run.
struct BackgroundWork {
  std::function<void()> run;
};

/// Passes each stage of a save on to a _StepSave of Python's.
class PythonSaveJob final : public SaveJob {
 public:
  explicit PythonSaveJob(nb::object job) : job_(std::move(job)) {}

  Planned plan(const std::shared_ptr<Session>& session, const std::shared_ptr<Store>& directory,
               const std::optional<Stability>& stability) override {
    const nb::gil_scoped_acquire gil;
    const nb::object planned = job_->attr("plan")(session, directory, stability);
    return {&save_in(planned[0]), nb::cast<std::optional<double>>(planned[1])};
  }
  void take_snapshot() override { call("take_snapshot"); }
  void launch(std::function<void()> work) override {
    const nb::gil_scoped_acquire gil;
    job_->attr("launch")(BackgroundWork{std::move(work)});
  }
  void finish_snapshot() override { call("finish_snapshot"); }
  void end(const SaveOutcome& outcome) override { tell("end", outcome); }
  void report() override { tell("report"); }
  bool take_unseen_failure() override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<bool>(job_->attr("take_unseen_failure")());
  }

 private:
  void call(const char* method) {
    const nb::gil_scoped_acquire gil;
    job_->attr(method)();
  }
  /// The save must end in the queue whatever Python makes of it.
  void tell(const char* method, auto... arguments) {
    const nb::gil_scoped_acquire gil;
    try {
      job_->attr(method)(std::move(arguments)...);
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(method);
    }
  }

  Held job_;
};

/// Collective. `python_host` is a _Host, which opens stores and describes exceptions.
std::shared_ptr<Manager> open_manager(Session& session, const nb::object& group,
                                      ManagerOptions options, const nb::object& python_host) {
  const Shared host = share(python_host);
  const auto opener_for = [&](Tier tier) {
    return [host, tier](const std::string& name) {
      const nb::gil_scoped_acquire gil;
      return nb::cast<std::shared_ptr<Store>>((*host)->attr("open_store")(tier, name));
    };
  };
  options.open_store = opener_for(Tier::Root);
  if (options.local) {
    options.local->open_store = opener_for(Tier::Local);
    options.local->on_thread_start = [host] {
      const nb::gil_scoped_acquire gil;
      (*host)->attr("lower_priority")();
    };
  }
  options.is_root_busy = [host] {
    const nb::gil_scoped_acquire gil;
    return nb::cast<bool>((*host)->attr("is_root_busy")());
  };
  options.session.interrupt = check_signals;
  options.session.translate = [host](const std::exception& thrown) {
    const auto* raised = dynamic_cast<const nb::python_error*>(&thrown);
    if (raised == nullptr) return Error(thrown.what());
    const nb::gil_scoped_acquire gil;
    const nb::object described = (*host)->attr("describe")(raised->value());
    return Error(nb::cast<std::string>(described[0]), nb::cast<ErrorDetails>(described[1]));
  };
  // The manager is deleted without the GIL, which its watchdog thread may be waiting for. The
  // deleter holds the group, which has to outlive the manager.
  auto destroy = [kept = share(group)](Manager* manager) {
    const nb::gil_scoped_acquire gil;
    without_gil([&] { delete manager; });
  };
  auto& ranks = nb::cast<Group&>(group);
  return {without_gil([&] { return new Manager(session, ranks, std::move(options)); }),
          std::move(destroy)};
}

using PythonLoader = nb::typed<nb::callable, void(std::int64_t, std::shared_ptr<Session>,
                                                  std::shared_ptr<Store>, Tier)>;

StepLoader loader_of(const PythonLoader& load) {
  return [&load](std::int64_t step, const std::shared_ptr<Session>& session,
                 const std::shared_ptr<Store>& directory, Tier tier) {
    const nb::gil_scoped_acquire gil;
    load(step, session, directory, tier);
  };
}

Clock::Duration from_seconds(double seconds) {
  return std::chrono::duration_cast<Clock::Duration>(std::chrono::duration<double>(seconds));
}

std::optional<Clock::Duration> from_seconds(std::optional<double> seconds) {
  return seconds ? std::optional(from_seconds(*seconds)) : std::nullopt;
}

void bind_options(const nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<Ranking>(module, "Ranking")
      .value("DEFAULT", Ranking::Default)
      .value("LOWEST", Ranking::Lowest)
      .value("HIGHEST", Ranking::Highest);
  nb::enum_<Tier>(module, "Tier").value("ROOT", Tier::Root).value("LOCAL", Tier::Local);
  nb::class_<ManagerOptions>(module, "ManagerOptions")
      .def(
          "__init__",
          [](ManagerOptions* self, const nb::bytes& typed_root, const nb::bytes& resolved_root,
             double timeout, bool waits_for_progress, bool is_xla, std::int64_t keep,
             std::int64_t keep_every, std::int64_t keep_best, Ranking ranking, std::int64_t every,
             std::int64_t every_microseconds, const std::vector<int>& signals, int pending_saves) {
            new (self)
                ManagerOptions{.typed_root = from_bytes(typed_root),
                               .resolved_root = from_bytes(resolved_root),
                               .open_store = nullptr,
                               .session = {.timeout = from_seconds(timeout),
                                           .waits_for_progress = waits_for_progress},
                               .style = is_xla ? StepStyle::Xla : StepStyle::Native,
                               .retention = {.last = keep, .every = keep_every, .best = keep_best},
                               .ranking = ranking,
                               .schedule = {.every_steps = every,
                                            .every_microseconds = every_microseconds,
                                            .signals = signals},
                               .pending_saves = pending_saves};
          },
          nb::kw_only(), "typed_root"_a, "resolved_root"_a, "timeout"_a, "waits_for_progress"_a,
          "is_xla"_a = false, "keep"_a = 0, "keep_every"_a = 0, "keep_best"_a = 0,
          "ranking"_a = Ranking::Default, "every"_a = 0, "every_microseconds"_a = 0,
          "signals"_a = std::vector<int>{}, "pending_saves"_a = 1)
      .def(
          "add_local_tier",
          [](ManagerOptions& self, const nb::bytes& path, std::int64_t keep, std::int64_t every,
             std::int64_t every_microseconds, std::int64_t memory) {
            self.local = {
                .path = from_bytes(path), .open_store = nullptr, .keep = keep, .memory = memory};
            self.schedule.local_every_steps = every;
            self.schedule.local_every_microseconds = every_microseconds;
          },
          nb::kw_only(), "path"_a, "keep"_a, "every"_a, "every_microseconds"_a, "memory"_a);
  nb::class_<Follower>(module, "Follower")
      .def(
          "__init__",
          [](Follower* self, std::optional<std::int64_t> after, std::optional<double> patience,
             bool falls_back) {
            new (self) Follower{
                .after = after, .patience = from_seconds(patience), .falls_back = falls_back};
          },
          nb::kw_only(), "after"_a.none(), "patience"_a.none(), "falls_back"_a)
      .def_prop_ro("pause", [](const Follower& self) -> std::optional<double> {
        if (!self.pause) return std::nullopt;
        return std::chrono::duration<double>(*self.pause).count();
      });
}

void bind_results(const nb::module_& module) {
  nb::class_<Totals>(module, "Totals")
      .def_ro("bytes", &Totals::bytes)
      .def_ro("shared_bytes", &Totals::shared_bytes)
      .def_ro("reused_bytes", &Totals::reused_bytes)
      .def_ro("phases", &Totals::phases)
      .def_ro("slowest_rank", &Totals::slowest_rank);
  nb::class_<SaveOutcome>(module, "SaveOutcome")
      .def_prop_ro("failure",
                   [](const SaveOutcome& self) -> std::optional<Failure> {
                     if (!self.failure) return std::nullopt;
                     return to_failure(*self.failure);
                   })
      .def_ro("totals", &SaveOutcome::totals)
      .def_prop_ro("warnings", [](const SaveOutcome& self) { return to_texts(self.warnings); });
  nb::class_<Restored>(module, "Restored")
      .def_ro("step", &Restored::step)
      .def_ro("totals", &Restored::totals);
  nb::class_<Step>(module, "Step")
      .def_ro("number", &Step::number)
      .def_ro("metric", &Step::metric)
      .def_ro("is_pinned", &Step::is_pinned)
      .def_ro("is_in_root", &Step::is_in_root)
      .def_ro("is_local", &Step::is_local)
      .def_ro("foreign_directory", &Step::foreign_directory)
      .def_ro("microseconds", &Step::time)
      .def_prop_ro("state", &Step::state);
  nb::class_<History>(module, "History")
      .def_ro("steps", &History::steps)
      .def("listed", &History::listed)
      .def("latest", &History::latest)
      .def("latest_in_root", &History::latest_in_root)
      .def("best_first", &History::best_first);
  nb::class_<BackgroundWork>(module, "BackgroundWork")
      .def("__call__", [](BackgroundWork& self) { std::exchange(self.run, nullptr)(); }, NoGil());
}

}  // namespace

void bind_manager(nb::module_& module) {
  using namespace nb::literals;
  bind_options(module);
  bind_results(module);
  nb::class_<Manager>(module, "Manager")
      .def_static("open", open_manager, "session"_a, "group"_a, "options"_a, "host"_a)
      .def("should_save", &Manager::should_save, "step"_a, NoGil())
      .def(
          "save",
          [](Manager& self, std::int64_t step, nb::object job, bool is_forced,
             bool is_in_background) {
            const auto shared = std::make_shared<PythonSaveJob>(std::move(job));
            return without_gil([&] {
              return self.save(step, {.is_forced = is_forced, .is_in_background = is_in_background},
                               shared);
            });
          },
          "step"_a, "job"_a, nb::kw_only(), "is_forced"_a, "is_in_background"_a)
      .def("wait", &Manager::wait, NoGil())
      .def(
          "drain",
          [](Manager& self, std::optional<double> patience) { self.drain(from_seconds(patience)); },
          nb::kw_only(), "patience"_a.none(), NoGil())
      .def("stop_draining", &Manager::stop_draining, NoGil())
      .def(
          "restore",
          [](Manager& self, const PythonLoader& load, const StepChoice& step, bool falls_back,
             bool may_be_new, double timeout) {
            const RestoreRequest request{.step = step,
                                         .falls_back = falls_back,
                                         .may_be_new = may_be_new,
                                         .timeout = from_seconds(timeout)};
            return without_gil([&] { return self.restore(request, loader_of(load)); });
          },
          "load"_a, nb::kw_only(), "step"_a, "falls_back"_a, "may_be_new"_a, "timeout"_a)
      .def(
          "follow",
          [](Manager& self, Follower& follower, const PythonLoader& load) {
            return without_gil([&] { return self.follow(follower, loader_of(load)); });
          },
          "follower"_a, "load"_a)
      .def("set_pinned", &Manager::set_pinned, "step"_a, "is_pinned"_a, NoGil())
      .def("remove", &Manager::remove, "step"_a, NoGil())
      .def("set_metric", &Manager::set_metric, "step"_a, "metric"_a.none(), NoGil())
      .def("refresh", &Manager::refresh, NoGil())
      .def("history", &Manager::history, "is_fresh"_a, NoGil())
      .def("take_warnings", [](Manager& self) { return to_texts(self.take_warnings()); })
      .def("watch_signals", &Manager::watch_signals)
      .def("note_preemption", &Manager::note_preemption)
      .def_prop_ro("should_stop", &Manager::should_stop)
      .def("stop_watching", &Manager::stop_watching, NoGil());
  module.def(
      "step_name",
      [](std::int64_t step, bool is_xla) {
        return step_name(is_xla ? StepStyle::Xla : StepStyle::Native, step);
      },
      "step"_a, "is_xla"_a);
  module.attr("DEFAULT_LOCAL_STEPS") = limits::kLocalSteps;
  module.def("outlive_signals", outlive_signals, "trainer"_a, "signals"_a);
}

}  // namespace shardkeep::bindings
