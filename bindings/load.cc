// Lets Python objects take part in core/load/load.h, and shows an open Checkpoint to Python.
#include "load.h"

#include "conversions.h"
#include "load/load.h"
#include "load/match/aliases.h"
#include "load/matching.h"
#include "maps.h"
#include "optimizers.h"
#include "save/plan/stock_plan.h"
#include "tools/keys.h"

namespace shardkeep::bindings {
namespace {

using namespace nb::literals;

// There is one of each of these for every tensor or piece, so they cross as plain tuples.
/// Offsets and sizes.
using BoxTuple = std::pair<Dims, Dims>;
/// Stored arrays, each with the boxes that are wanted of it.
using WantedBoxes = std::vector<std::pair<int, std::vector<BoxTuple>>>;
/// The fields of Overlap in _load/read.py.
using OverlapTuple = std::tuple<int, int, BoxTuple, BoxTuple, bool>;
/// A leaf's name, its kind and its stored array.
using LeafTuple = std::tuple<nb::str, NodeKind, int>;

std::vector<Box> boxes_of(const std::vector<BoxTuple>& tuples) {
  std::vector<Box> boxes;
  boxes.reserve(tuples.size());
  for (const auto& [offsets, sizes] : tuples) boxes.push_back({.offsets = offsets, .sizes = sizes});
  return boxes;
}

/// Destinations that have the wanted boxes and no memory.
Destinations destinations_of(const Manifest& manifest, const WantedBoxes& wanted) {
  Destinations destinations;
  for (const auto& [source, boxes] : wanted) {
    destinations.sources.push_back(source);
    LocalArray& array = destinations.arrays.emplace_back();
    array.dtype = manifest.arrays.at(source).dtype;
    array.shape = manifest.layout_of(source).shape;
    for (Box& box : boxes_of(boxes)) {
      View& shard = array.shards.emplace_back();
      shard.box = std::move(box);
      shard.dtype = array.dtype;
    }
  }
  return destinations;
}

std::vector<std::vector<OverlapTuple>> overlap_tuples(
    const Manifest& manifest, const std::vector<std::vector<Overlap>>& overlaps) {
  const auto tuple_of = [](const Box& box) { return BoxTuple(box.offsets, box.sizes); };
  std::vector<std::vector<OverlapTuple>> tuples(overlaps.size());
  for (std::size_t i = 0; i < overlaps.size(); ++i) {
    for (const auto& [shard, id, part, is_opaque] : overlaps[i]) {
      tuples[i].emplace_back(shard, id.piece, tuple_of(manifest.box_of(id)), tuple_of(part),
                             is_opaque);
    }
  }
  return tuples;
}

/// `reads` is a sequence of the PickleRead of _load/read.py. It must outlive the result.
PickleReads pickle_reads_of(nb::handle reads) {
  PickleReads converted;
  for (const nb::handle read : reads) {
    converted.pieces.push_back({.array = nb::cast<int>(read[0]), .piece = nb::cast<int>(read[1])});
  }
  converted.decode = [reads](std::size_t position, std::string item) {
    const nb::gil_scoped_acquire gil;
    const nb::bytes bytes = to_bytes(item);
    std::string().swap(item);  // frees what may be a large copy
    reads[position][2](bytes);
  };
  return converted;
}

/// Forwards to a LeafLoader of _load/leaves.py. It must be destroyed with the GIL held.
class PythonLeafReceiver final : public LeafReceiver {
 public:
  PythonLeafReceiver(nb::object loader, const Manifest& manifest)
      : loader_(std::move(loader)), manifest_(&manifest) {}

  PickleReads values() override {
    const nb::gil_scoped_acquire gil;
    return pickle_reads_of(keep(loader_.attr("values")()));
  }
  void allocate() override {
    const nb::gil_scoped_acquire gil;
    loader_.attr("allocate")();
  }
  Destinations wanted_boxes() override {
    const nb::gil_scoped_acquire gil;
    return destinations_of(*manifest_, nb::cast<WantedBoxes>(loader_.attr("wanted_boxes")()));
  }
  TensorReads plan_tensors(const std::vector<std::vector<Overlap>>& overlaps) override {
    const nb::gil_scoped_acquire gil;
    const nb::object plan = loader_.attr("plan_tensors")(overlap_tuples(*manifest_, overlaps));
    return {.subclass_checks = pickle_reads_of(keep(plan.attr("subclass_checks"))),
            .elements = {.arrays = to_arrays(plan.attr("arrays")),
                         .sources = nb::cast<std::vector<int>>(plan.attr("sources"))},
            .stager = &stager_.emplace(keep(plan.attr("stager"))),
            .subclass_fills = pickle_reads_of(keep(plan.attr("subclass_fills")))};
  }
  void finish() override {
    const nb::gil_scoped_acquire gil;
    kept_.clear();  // which frees the stager's buffers
    loader_.attr("finish")();
  }

 private:
  /// Keeps an object alive until all leaves have been read.
  nb::handle keep(nb::object object) { return kept_.emplace_back(std::move(object)); }

  nb::object loader_;
  const Manifest* manifest_;
  std::vector<nb::object> kept_;
  std::optional<PythonStager> stager_;
};

/// Forwards to a LoadOperation of _load/operation.py, which may use the Checkpoint that it is given
/// only until the load ends. It must be destroyed with the GIL held.
class PythonLoadTarget final : public LoadTarget {
 public:
  explicit PythonLoadTarget(nb::handle operation) : operation_(operation) {}

  std::optional<Selection> select(const Checkpoint& checkpoint) override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::optional<Selection>>(operation_.attr("select")(&checkpoint));
  }
  const State& describe(Checkpoint& checkpoint) override {
    const nb::gil_scoped_acquire gil;
    manifest_ = &checkpoint.manifest();
    state_ = operation_.attr("describe")(&checkpoint);
    return nb::cast<State&>(state_);
  }
  LeafReceiver& accept(std::vector<ResultNode> result, const MatchReport& /*report*/) override {
    const nb::gil_scoped_acquire gil;
    const auto aliases = find_aliases(nb::cast<State&>(state_), result);
    return receiver_.emplace(operation_.attr("accept")(from_result(result), aliases), *manifest_);
  }
  void hand_over(const LoadOutcome& outcome) override {
    const nb::gil_scoped_acquire gil;
    operation_.attr("hand_over")(outcome);
  }

 private:
  nb::handle operation_;
  const Manifest* manifest_ = nullptr;
  nb::object state_;
  std::optional<PythonLeafReceiver> receiver_;
};

/// Lets the core see the code of each CheckpointError that `call` raises. The last one is raised
/// again as it is.
void retry_python_call(const nb::typed<nb::callable, void()>& call) {
  std::exception_ptr raised;
  try {
    retry_if_step_deleted([&] {
      try {
        call();
      } catch (const nb::python_error& error) {
        ErrorCode code = ErrorCode::Other;
        if (!nb::try_cast(nb::getattr(error.value(), "_code", nb::none()), code, false)) throw;
        raised = std::current_exception();
        fail(code, "the call has failed");
      }
    });
  } catch (const Error&) {
    std::rethrow_exception(raised);
  }
}

void bind_load_options(const nb::module_& module) {
  nb::enum_<PerRankPolicy>(module, "PerRankPolicy")
      .value("REFUSE", PerRankPolicy::Refuse)
      .value("SKIP", PerRankPolicy::Skip)
      .value("ALL", PerRankPolicy::All);
  nb::enum_<Prefer>(module, "Prefer")
      .value("NEITHER", Prefer::Neither)
      .value("NATIVE", Prefer::Native)
      .value("STOCK", Prefer::Stock)
      .value("SAFETENSORS", Prefer::Safetensors)
      .value("CHECKPOINT", Prefer::Checkpoint);
  nb::enum_<ReadSharing>(module, "ReadSharing")
      .value("DEFAULT", ReadSharing::Default)
      .value("ALWAYS", ReadSharing::Always)
      .value("NEVER", ReadSharing::Never);
  nb::class_<StepChoice>(module, "StepChoice")
      .def_static("unstated", [] { return StepChoice{}; })
      .def_static("latest", [] { return StepChoice{.kind = StepChoice::Kind::Latest}; })
      .def_static("best", [] { return StepChoice{.kind = StepChoice::Kind::Best}; })
      .def_static(
          "numbered",
          [](std::int64_t step) {
            return StepChoice{.kind = StepChoice::Kind::Numbered, .number = step};
          },
          "step"_a);
  nb::class_<Selection>(module, "Selection")
      .def(nb::init<decltype(Selection::names), decltype(Selection::renames),
                    decltype(Selection::excluded)>(),
           nb::kw_only(), "names"_a.none(), "renames"_a, "excluded"_a);
  nb::class_<MatchOptions>(module, "MatchOptions")
      .def(nb::init<>())
      .def_rw("ignores_missing", &MatchOptions::ignores_missing)
      .def_rw("ignores_unexpected", &MatchOptions::ignores_unexpected)
      .def_rw("cast", &MatchOptions::cast)
      .def_rw("per_rank", &MatchOptions::per_rank)
      .def_rw("from_rank", &MatchOptions::from_rank, nb::arg().none())
      .def_rw("policy", &MatchOptions::policy)
      .def_rw("lists_all", &MatchOptions::lists_all);
  const auto names = [](std::vector<std::string> MatchReport::* list) {
    return [list](const LoadOutcome& self) { return to_texts(self.match.*list); };
  };
  nb::class_<LoadOutcome>(module, "LoadOutcome")
      .def_prop_ro("missing", names(&MatchReport::missing))
      .def_prop_ro("unexpected", names(&MatchReport::unexpected))
      .def_prop_ro("skipped", names(&MatchReport::skipped))
      .def_ro("unverified_bytes", &LoadOutcome::unverified_bytes);
}

/// The methods that only look at the manifest.
void bind_checkpoint_queries(nb::class_<Checkpoint>& checkpoint) {
  checkpoint.def_prop_ro("path", [](const Checkpoint& self) { return to_bytes(self.path()); })
      .def_prop_ro("has_second_checkpoint", &Checkpoint::has_second_checkpoint)
      .def_prop_ro("may_have_opaque_pieces", &Checkpoint::may_have_opaque_pieces)
      .def(
          "entry_names",
          [](const Checkpoint& self) { return to_texts(entry_names(self.manifest().nodes)); },
          "The dotted names of what a Selection can choose or rename.")
      .def(
          "describe",
          [](const Checkpoint& self, int number) {
            const Array& array = self.manifest().arrays.at(number);
            self.manifest().require_readable(number);
            return std::pair(std::string(array.dtype->name),
                             self.manifest().layout_of(number).shape);
          },
          "array"_a, "The dtype and the shape of a stored array.")
      .def(
          "listed",
          [](const Checkpoint& self) {
            std::vector<LeafTuple> found;
            for (const Node& node : self.manifest().nodes) {
              if (node.array == kNone || !node.dcp_name) continue;
              found.emplace_back(to_text(*node.dcp_name), node.kind, node.array);
            }
            return found;
          },
          "The name, kind and stored array of each entry of DCP's index.")
      .def(
          "leaves_by_name",
          [](Checkpoint& self) {
            std::vector<LeafTuple> found;
            for (const Leaf& leaf : list_unambiguous_leaves(self.manifest(), self.tree())) {
              found.emplace_back(to_text(leaf.name), self.manifest().nodes[leaf.node].kind,
                                 leaf.array);
            }
            return found;
          },
          "The name, kind and stored array of each entry that `open` shows.")
      .def(
          "present_to_planner",
          [](Checkpoint& self, const Session& session, bool with_containers) {
            return to_bytes(
                without_gil([&] { return self.present_to_planner(session, with_containers); }));
          },
          "session"_a, "with_containers"_a);
}

/// The single collective steps, for `open` and for DCP's planners, which have no tree to match.
void bind_checkpoint_steps(nb::class_<Checkpoint>& checkpoint) {
  checkpoint
      .def(
          "__init__",
          [](Checkpoint* self, Session& session, Store& store, Prefer prefer,
             const std::optional<StepChoice>& step) {
            const CheckpointChoice choice{.prefer = prefer, .step = step};
            new (self) Checkpoint(
                store, without_gil([&] { return resolve_path(session, store, choice); }));
          },
          "session"_a, "store"_a, "prefer"_a, "step"_a.none(), nb::keep_alive<1, 3>())
      .def(
          "choose_versions",
          [](const Checkpoint& self, Session& session, const WantedBoxes& wanted,
             const FromRank& from_rank) {
            std::vector<std::pair<int, std::vector<Box>>> converted;
            converted.reserve(wanted.size());
            for (const auto& [array, boxes] : wanted)
              converted.emplace_back(array, boxes_of(boxes));
            return agree_on_versions(session, self.manifest(), converted, from_rank);
          },
          "session"_a, "wanted"_a, "from_rank"_a.none(), NoGil())
      .def(
          "find_opaque",
          [](Checkpoint& self, Session& session, const WantedBoxes& wanted, std::int64_t memory) {
            const Destinations destinations = destinations_of(self.manifest(), wanted);
            return overlap_tuples(self.manifest(), self.find_opaque(session, destinations, memory));
          },
          "session"_a, "wanted"_a, "memory"_a, NoGil())
      .def(
          "read",
          [](Checkpoint& self, Session& session, std::vector<int> sources, nb::handle arrays,
             nb::handle stager, std::int64_t memory) {
            const Destinations destinations{.arrays = to_arrays(arrays),
                                            .sources = std::move(sources)};
            PythonStager python_stager(stager);
            without_gil([&] {
              self.read(session, destinations, {.stager = &python_stager, .memory = memory});
            });
          },
          "session"_a, "sources"_a, "arrays"_a, "stager"_a, "memory"_a)
      .def(
          "read_items",
          [](Checkpoint& self, Session& session, nb::handle reads, std::int64_t memory) {
            const PickleReads items = pickle_reads_of(reads);
            without_gil([&] { self.read_items(session, items.pieces, memory, items.decode); });
          },
          "session"_a, "reads"_a, "memory"_a)
      .def(
          "finish_checks",
          [](Checkpoint& self, Session& session, std::int64_t memory) {
            return self.finish_checks(session, memory);
          },
          "session"_a, "memory"_a, NoGil());
}

void bind_load_entry_points(nb::module_& module) {
  module.def(
      "load",
      [](Session& session, Store& store, nb::handle operation, Prefer prefer,
         const std::optional<StepChoice>& step, const MatchOptions& match, std::int64_t memory,
         ReadSharing sharing, bool dequantizes, const LayoutMap& layout_map) {
        PythonLoadTarget target(operation);
        const LoadOptions options{.match = match,
                                  .memory = memory,
                                  .sharing = sharing,
                                  .dequantizes = dequantizes,
                                  .layout_map = layout_map};
        without_gil(
            [&] { load(session, store, {.prefer = prefer, .step = step}, options, target); });
      },
      "session"_a, "store"_a, "operation"_a, nb::kw_only(), "prefer"_a, "step"_a.none(), "match"_a,
      "memory"_a, "sharing"_a, "dequantizes"_a, "layout_map"_a.none());
  module.def(
      "load",
      [](Session& session, Checkpoint& checkpoint, nb::handle operation, const MatchOptions& match,
         std::int64_t memory) {
        PythonLoadTarget target(operation);
        without_gil([&] { load(session, checkpoint, {.match = match, .memory = memory}, target); });
      },
      "session"_a, "checkpoint"_a, "operation"_a, nb::kw_only(), "match"_a, "memory"_a);
  module.def(
      "read_leaves",
      [](Session& session, Checkpoint& checkpoint, nb::object loader, std::int64_t memory) {
        PythonLeafReceiver receiver(std::move(loader), checkpoint.manifest());
        without_gil([&] { read_leaves(session, checkpoint, receiver, memory); });
      },
      "session"_a, "checkpoint"_a, "loader"_a, "memory"_a);
  module.def("retry_if_step_deleted", retry_python_call, "call"_a);
}

}  // namespace

void bind_load(nb::module_& module) {
  bind_load_options(module);
  nb::class_<Checkpoint> checkpoint(module, "Checkpoint");
  bind_optimizers(checkpoint);
  bind_checkpoint_maps(checkpoint);
  bind_checkpoint_queries(checkpoint);
  bind_checkpoint_steps(checkpoint);
  bind_load_entry_points(module);
  module.def(
      "require_stored_whole",
      [](const std::string& name, const Dims& shape, const std::vector<BoxTuple>& chunks) {
        require_stored_whole(name, shape, boxes_of(chunks));
      },
      "name"_a, "shape"_a, "chunks"_a);
}

}  // namespace shardkeep::bindings
