// shardkeep._core. It converts arguments and releases the GIL, and decides nothing.
#include <nanobind/stl/unique_ptr.h>

#include <cstdio>
#include <cstdlib>
#include <set>

#include "base/crc32.h"
#include "communication/session.h"
#include "communication/thread_group.h"
#include "conversions.h"
#include "errors.h"
#include "formats/torch/item_writer.h"
#include "formats/torch/torch_file.h"
#include "load.h"
#include "load/match/wrappers.h"
#include "manager.h"
#include "python_group.h"
#include "save.h"
#include "state/policy.h"
#include "store.h"
#include "tools.h"

namespace shardkeep::bindings {
namespace {

nb::tuple open_value(const nb::bytes& item) {
  const Zip zip({item.c_str(), item.size()});
  constexpr std::string_view kFolder = "data/";
  nb::dict storages;
  for (const auto& [name, entry] : zip.entries()) {
    if (!name.starts_with(kFolder)) continue;
    storages[to_text(name.substr(kFolder.size()))] =
        nb::make_tuple(zip.offset_of(entry), entry.bytes);
  }
  return nb::make_tuple(to_bytes(read_torch_pickle(zip)), storages);
}

void bind_state(nb::module_& module) {
  nb::enum_<Key::Kind>(module, "KeyKind")
      .value("INTEGER", Key::Kind::Integer)
      .value("PICKLED", Key::Kind::Pickled);
  nb::enum_<NodeKind>(module, "Kind")
      .value("MAPPING", NodeKind::Mapping)
      .value("LIST", NodeKind::List)
      .value("TUPLE", NodeKind::Tuple)
      .value("TENSOR", NodeKind::Tensor)
      .value("VALUE", NodeKind::Value)
      .value("PER_RANK", NodeKind::PerRank);
  nb::enum_<Fit>(module, "Fit")
      .value("EXACT", Fit::Exact)
      .value("GROWS", Fit::Grows)
      .value("FOLLOWS", Fit::Follows)
      .value("REPLACED", Fit::Replaced)
      .value("TAKES_ALL", Fit::TakesAll)
      .value("IF_SAVED", Fit::IfSaved)
      .value("UNSAVED", Fit::Unsaved)
      .value("IGNORED", Fit::Ignored);
  nb::class_<Policy>(module, "Policy")
      .def_static("native", &Policy::native)
      .def_static("dcp", &Policy::dcp, nb::arg("is_strict"))
      .def_ro("allows_pickled_shards", &Policy::allows_pickled_shards)
      .def_ro("allows_change_before_snapshot", &Policy::allows_change_before_snapshot)
      .def_ro("framework_casts", &Policy::framework_casts)
      .def_ro("refuses_doubtful_loads", &Policy::refuses_doubtful_loads);
  nb::class_<State>(module, "State")
      .def("__init__", [](State* self, nb::handle nodes,
                          nb::handle arrays) { new (self) State(to_state(nodes, arrays)); })
      .def("add_notes",
           [](State& self, const std::vector<std::pair<int, std::string>>& notes) {
             for (const auto& [node, note] : notes) self.nodes.at(node).note = note;
           })
      .def("add_parameters", [](State& self, const std::vector<std::pair<int, int>>& pairs) {
        self.parameter_of.insert(pairs.begin(), pairs.end());
      });
  module.def("pair_names",
             [](const std::vector<std::string>& wanted, const std::vector<std::string>& saved) {
               return pair_names({wanted.begin(), wanted.end()}, {saved.begin(), saved.end()});
             });
  module.def("block_sum_weights", [] {
    const std::vector<std::int16_t> weights = block_sum_weights();
    return to_bytes(text_of(std::as_bytes(std::span(weights))));
  });
  module.def("dtype_size", [](const std::string& name) {
    const DType* dtype = find_dtype(name);
    return dtype == nullptr ? 0 : dtype->size;
  });
  module.def("storage_dtype",
             [](const std::string& name) { return std::string(storage_dtype(name).name); });
  module.def("frame_value", [](const nb::bytes& pickle) {
    return to_bytes(frame_value({pickle.c_str(), pickle.size()}));
  });
  module.def("open_value", open_value);
  module.def("check_pickle", [](const nb::bytes& pickle) {
    require_fit_for_python({pickle.c_str(), pickle.size()});
  });
}

nb::bytes route(Session& session, const nb::bytes& message, const nb::callable& decide) {
  const std::string own = from_bytes(message);
  return to_bytes(without_gil([&] {
    return session.gather_scatter(own, [&](const std::vector<std::string>& all) {
      const nb::gil_scoped_acquire gil;
      nb::list messages;
      for (const std::string& one : all) messages.append(to_bytes(one));
      std::vector<std::string> replies;
      const nb::object decided = decide(messages);
      for (const nb::handle reply : decided)
        replies.push_back(from_bytes(nb::cast<nb::bytes>(reply)));
      if (replies.size() != all.size())
        fail("there are ", replies.size(), " plans for ", all.size(), " ranks");
      return replies;
    });
  }));
}

std::vector<std::pair<std::string, std::string>> unite(
    Session& session, const std::vector<std::pair<std::string, std::string>>& own) {
  return session.gather(own, [](const auto& all) {
    std::set<std::pair<std::string, std::string>> distinct;
    for (const auto& some : all) distinct.insert(some.begin(), some.end());
    return std::vector(distinct.begin(), distinct.end());
  });
}

void bind_seams(const nb::module_& module) {
  nb::class_<Group>(module, "Group")
      .def_static("alone", [] { return std::move(make_thread_groups(1).front()); })
      .def_static("over", make_python_group);
  nb::class_<Session>(module, "Session")
      .def(
          "__init__",
          [](Session* self, Group& group, const std::string& verb, const nb::bytes& typed_path,
             const nb::bytes& resolved_path, double timeout, bool waits_for_progress) {
            const std::chrono::duration<double> seconds(timeout);
            new (self) Session(group, {verb, from_bytes(typed_path), from_bytes(resolved_path)},
                               {.timeout = std::chrono::duration_cast<Clock::Duration>(seconds),
                                .interrupt = check_signals,
                                .waits_for_progress = waits_for_progress});
          },
          nb::keep_alive<1, 2>())
      .def("start", &Session::start, NoGil())
      .def_prop_ro("rank", &Session::rank)
      .def_prop_ro("size", &Session::size)
      .def("route", route)
      .def("unite", unite, NoGil())
      .def("enter", &Session::enter)
      .def("ignore_interrupts", &Session::ignore_interrupts)
      .def("warn", &Session::warn)
      .def("take_warnings", [](Session& self) { return to_texts(self.take_warnings()); })
      .def("finish", &Session::finish, NoGil())
      .def("leave", &Session::leave)
      .def("skip",
           [](Session& self, const std::string& what) { return to_failure(self.skip(what)); })
      .def("abandon", [](Session& self, const std::string& message, const ErrorDetails& details) {
        const Error own(message, details);
        const Error first = without_gil([&] { return self.abandon(own); });
        return to_failure(first);
      });
}

/// An exit handler in Python cannot set the status without cutting off the others.
void fail_at_exit() {
  Py_AtExit([] {
    static_cast<void>(std::fflush(nullptr));
    std::_Exit(1);
  });
}

}  // namespace
}  // namespace shardkeep::bindings

NB_MODULE(_core, module) {
  using namespace shardkeep;
  // Groups are cached until exit, which is no leak.
  nanobind::set_leak_warnings(false);
  bindings::bind_errors(module);
  bindings::bind_state(module);
  bindings::bind_seams(module);
  bindings::bind_store(module);
  bindings::bind_save(module);
  bindings::bind_load(module);
  bindings::bind_manager(module);
  bindings::bind_tools(module);
  module.def("fail_at_exit", bindings::fail_at_exit);
  module.attr("PIECE_BYTES") = limits::kPieceBytes;
  module.attr("DEFAULT_MEMORY") = limits::kDefaultMemory;
  module.attr("OVERTAKEN_LOADS") = limits::kOvertakenLoads;
  module.attr("DEFAULT_TIMEOUT") = static_cast<double>(limits::kDefaultTimeout.count());
  module.attr("FINGERPRINT_BLOCK_BYTES") = kFingerprintBlockBytes;
  module.attr("LOWEST_RANK") = kLowestRank;
  module.attr("GROUPS_NOTE") = std::string(kGroupsNote);
  module.attr("OPTIMIZER_NOTE") = std::string(kOptimizerNote);
  module.attr("PLAIN_NOTE") = std::string(kPlainNote);
  module.attr("MAX_NESTING") = limits::kNesting;
  module.attr("STAGING_ALIGNMENT") = limits::kStagingAlignment;
  module.attr("VERSION") = SHARDKEEP_VERSION;
  module.attr("CRC_KERNEL") = std::string(crc_kernels().front().name);
}
