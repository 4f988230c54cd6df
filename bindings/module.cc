// shardkeep._core. It converts arguments and releases the GIL, and decides nothing.
#include <nanobind/stl/unique_ptr.h>

#include "base/crc32.h"
#include "conversions.h"
#include "engine/checkpoint.h"
#include "engine/save.h"
#include "format/dcp_index.h"
#include "format/torch_item.h"
#include "group/thread_group.h"
#include "plan/stock_plan.h"
#include "python_group.h"
#include "store/posix_store.h"

namespace shardkeep::bindings {
namespace {

using NoGil = nb::call_guard<nb::gil_scoped_release>;

void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void bind_errors(const nb::module_& module) {
  const nb::object type = nb::steal(PyErr_NewException("shardkeep._core.Error", nullptr, nullptr));
  module.attr("Error") = type;
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* python_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& error) {
          PyErr_SetObject(static_cast<PyObject*>(python_type), to_text(error.what()).ptr());
        }
      },
      type.ptr());
}

void bind_state(nb::module_& module) {
  nb::enum_<Key::Kind>(module, "KeyKind")
      .value("TEXT", Key::Kind::Text)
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
      .value("TAKES_ALL", Fit::TakesAll);
  nb::class_<State>(module, "State")
      .def("__init__", [](State* self, nb::handle nodes, nb::handle arrays) {
        new (self) State(to_state(nodes, arrays));
      });
  module.def("dtype_size", [](const std::string& name) {
    const DType* dtype = find_dtype(name);
    return dtype == nullptr ? 0 : dtype->size;
  });
  module.def("frame_value", [](const nb::bytes& pickle) {
    return to_bytes(frame_value({pickle.c_str(), pickle.size()}));
  });
  module.def("unframe_value", [](const nb::bytearray& item) -> std::optional<nb::bytes> {
    const auto pickle = unframe_value({item.c_str(), item.size()});
    return pickle ? std::optional(to_bytes(*pickle)) : std::nullopt;
  });
}

void bind_seams(const nb::module_& module) {
  nb::class_<Store>(module, "Store").def_static("posix", [](const nb::bytes& root) {
    return make_posix_store(from_bytes(root));
  });
  nb::class_<Group>(module, "Group")
      .def_static("alone", [] { return std::move(make_thread_groups(1).front()); })
      .def_static("over", make_python_group);
  nb::class_<Session>(module, "Session")
      .def(
          "__init__",
          [](Session* self, Group& group, const std::string& verb, const nb::bytes& typed_path,
             const nb::bytes& resolved_path, double timeout) {
            const std::chrono::duration<double> seconds(timeout);
            new (self)
                Session(group, {verb, from_bytes(typed_path), from_bytes(resolved_path)},
                        {std::chrono::duration_cast<Clock::Duration>(seconds), check_signals});
          },
          nb::keep_alive<1, 2>())
      .def("start", &Session::start, NoGil())
      .def("enter", &Session::enter)
      .def("finish", &Session::finish, NoGil())
      .def("leave", &Session::leave)
      .def("abandon", [](Session& self, const std::string& cause) {
        return to_text(without_gil([&] { return self.abandon(cause); }));
      });
}

void bind_save(nb::module_& module) {
  nb::class_<SaveResult>(module, "SaveResult")
      .def_prop_ro("warnings", [](const SaveResult& self) { return to_texts(self.warnings); })
      .def("dcp_index", [](const SaveResult& self) {
        return to_bytes(without_gil([&] {
          return encode_dcp_index(*self.plan, place_items(*self.plan), limits::kTensorBytes);
        }));
      });
  module.def("save", [](Session& session, Store& store, State& state, nb::handle stager,
                        std::int64_t memory, bool compare_in_full, bool lenient) {
    PythonStager python_stager(stager);
    return without_gil([&] {
      return save(session, store, state, &python_stager, {memory, compare_in_full, lenient});
    });
  });
  module.def("choose_shard_writers", choose_shard_writers);
}

nb::tuple match(const Checkpoint& self, Session& session, const State& target, bool partial,
                bool cast, PerRankPolicy per_rank, bool lenient) {
  std::vector<std::string> warnings;
  const auto result = without_gil(
      [&] { return self.match(session, target, {partial, cast, per_rank, lenient}, warnings); });
  return nb::make_tuple(from_result(result), to_texts(warnings));
}

nb::list read(Checkpoint& self, Session& session, std::vector<int> sources, nb::handle arrays,
              nb::handle stager, std::int64_t memory) {
  Destinations destinations{to_arrays(arrays), std::move(sources)};
  PythonStager python_stager(stager);
  std::vector<std::string> warnings;
  without_gil([&] { self.read(session, destinations, &python_stager, memory, warnings); });
  return to_texts(warnings);
}

void bind_load(nb::module_& module) {
  nb::enum_<PerRankPolicy>(module, "PerRankPolicy")
      .value("REFUSE", PerRankPolicy::Refuse)
      .value("SKIP", PerRankPolicy::Skip)
      .value("ALL", PerRankPolicy::All);
  nb::class_<Survey>(module, "Survey")
      .def_ro("has_stock", &Survey::has_stock)
      .def_prop_ro("has_own", [](const Survey& self) { return self.manifest.has_value(); });
  module.def("survey", survey, NoGil());
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(
          "__init__",
          [](Checkpoint* self, Store& store, Survey& found) {
            new (self) Checkpoint(store, std::move(found));
          },
          nb::keep_alive<1, 2>())
      .def("match", match)
      .def("read", read)
      .def("describe",
           [](const Checkpoint& self, int number) {
             const Array& array = self.manifest().arrays.at(number);
             return std::pair(std::string(array.dtype->name),
                              self.manifest().layout_of(number).shape);
           })
      .def("leaves", [](const Checkpoint& self) {
        nb::list leaves;
        for (const Node& node : self.manifest().nodes) {
          if (is_leaf(node.kind) && node.dcp_name) {
            leaves.append(nb::make_tuple(*node.dcp_name, node.kind, node.array));
          }
        }
        return leaves;
      });
  module.def("require_stored_whole", [](const std::string& name, const Dims& shape,
                                        const std::vector<std::pair<Dims, Dims>>& chunks) {
    std::vector<Box> boxes;
    boxes.reserve(chunks.size());
    for (const auto& [offsets, sizes] : chunks) boxes.push_back({offsets, sizes});
    require_stored_whole(name, shape, boxes);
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
  bindings::bind_save(module);
  bindings::bind_load(module);
  module.attr("DEFAULT_MEMORY") = limits::kDefaultMemory;
  module.attr("DEFAULT_TIMEOUT") = static_cast<double>(limits::kDefaultTimeout.count());
  module.attr("MAX_NESTING") = limits::kNesting;
  module.attr("CRC_KERNEL") = std::string(crc_kernels().front().name);
}
