// Binds Group and Session. core/communication/session.h describes what each method does.
#include "session.h"

#include <nanobind/stl/unique_ptr.h>

#include "communication/channel.h"
#include "communication/session.h"
#include "communication/thread_group.h"
#include "conversions.h"
#include "errors.h"
#include "pending.h"
#include "python_group.h"

namespace shardkeep::bindings {
namespace {

void make_session(Session* self, Group& group, const std::string& verb, const nb::bytes& typed_path,
                  const nb::bytes& resolved_path, double timeout, bool waits_for_progress) {
  const std::chrono::duration<double> seconds(timeout);
  new (self) Session(group,
                     {.verb = verb,
                      .typed_path = from_bytes(typed_path),
                      .resolved_path = from_bytes(resolved_path)},
                     {.timeout = std::chrono::duration_cast<Clock::Duration>(seconds),
                      .interrupt = check_signals,
                      .waits_for_progress = waits_for_progress});
}

using BytesList = nb::typed<nb::list, nb::bytes>;

/// Session::gather_scatter(), with a Python function that decides.
nb::bytes gather_scatter_bytes(Session& session, const nb::bytes& message,
                               const nb::typed<nb::callable, BytesList(BytesList)>& decide) {
  const auto decide_in_python = [&](const std::vector<std::string>& all) {
    const nb::gil_scoped_acquire gil;
    nb::list messages;
    for (const std::string& one : all) messages.append(to_bytes(one));
    std::vector<std::string> replies;
    for (const nb::bytes& reply : nb::cast<std::vector<nb::bytes>>(decide(messages))) {
      replies.push_back(from_bytes(reply));
    }
    if (replies.size() != all.size()) {
      fail(ErrorCode::Usage, "there are ", replies.size(), " plans for ", all.size(), " ranks");
    }
    return replies;
  };
  const std::string own = from_bytes(message);
  return to_bytes(without_gil([&] { return session.gather_scatter(own, decide_in_python); }));
}

std::vector<std::string> distinct_messages(Session& session, const std::string& message) {
  return session.gather_deduplicated({message},
                                     [](const DedupGather& gathered) { return gathered.parts; });
}

using PythonObserver =
    nb::typed<nb::callable, void(std::string, std::int64_t, std::int64_t, double)>;

void observe_session(Session& session, const std::optional<PythonObserver>& observer) {
  if (!observer) {
    session.progress().observe(nullptr);
    return;
  }
  const auto held = std::make_shared<Held>(*observer);
  session.progress().observe([held](const CallProgress::Status& status) {
    const nb::gil_scoped_acquire gil;
    (**held)(status.phase, status.done_bytes, status.total_bytes, status.seconds);
  });
}

Failure abandon_session(Session& session, const std::string& message, const ErrorDetails& details) {
  const Error own(message, details);
  return to_failure(without_gil([&] { return session.abandon(own); }));
}

}  // namespace

void bind_session(const nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Group>(module, "Group", "The ranks of a call, and a key-value store that they share.")
      .def_static(
          "alone", [] { return std::move(make_thread_groups(1).front()); },
          "A new group of this rank alone.")
      .def_static("over", make_python_group, "rank"_a, "size"_a, "peers"_a,
                  "combiner"_a = nb::none(),
                  "A group on a framework's store. _communication/peers.py has the two types.")
      .def(
          "channel",
          [](Group& self, const std::string& name) -> std::unique_ptr<Group> {
            return std::make_unique<Channel>(self, name);
          },
          "name"_a, nb::keep_alive<0, 1>(),
          "The same ranks, for a call that runs beside one on this group.");
  nb::class_<Session>(module, "Session", "One rank's side of a collective call.")
      .def("__init__", make_session, "group"_a, "verb"_a, "typed_path"_a, "resolved_path"_a,
           "timeout"_a, "waits_for_progress"_a, nb::keep_alive<1, 2>())
      .def_prop_ro("rank", &Session::rank)
      .def_prop_ro("size", &Session::size)
      .def("start", &Session::start, NoGil())
      .def("finish", &Session::finish, NoGil())
      .def("abandon", abandon_session, "message"_a, "details"_a,
           "Ends the call with a failure, and returns the first failure of any rank.")
      .def("leave", &Session::leave)
      .def(
          "skip",
          [](Session& self, const std::string& circumstance) {
            return to_failure(self.skip(circumstance));
          },
          "circumstance"_a)
      .def("gather_scatter", gather_scatter_bytes, "message"_a, "decide"_a,
           "Gather and scatter: on rank 0, `decide` turns all messages into a reply for each rank.")
      .def("unite", &Session::unite<std::pair<std::string, std::string>>, "pairs"_a, NoGil(),
           "Returns the distinct pairs of all ranks, sorted.")
      .def("distinct", distinct_messages, "message"_a, NoGil(),
           "Returns the distinct messages of all ranks. One that many have travels only once.")
      .def("enter", &Session::enter, "phase"_a)
      .def("observe", observe_session, "observer"_a.none(),
           "Has the phase, the bytes done and to do, and the seconds reported now and then.")
      .def("ignore_interrupts", &Session::ignore_interrupts)
      .def("warn", &Session::warn, "warnings"_a)
      .def("take_warnings", [](Session& self) { return to_texts(self.take_warnings()); });
}

}  // namespace shardkeep::bindings
