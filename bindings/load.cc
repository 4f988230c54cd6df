#include "load.h"

#include "conversions.h"
#include "load/checkpoint.h"
#include "load/match/aliases.h"
#include "load/matching.h"
#include "manager/step_choice.h"
#include "optimizers.h"
#include "save/plan/stock_plan.h"
#include "tools/keys.h"

namespace shardkeep::bindings {
namespace {

using Boxes = std::vector<std::pair<Dims, Dims>>;

std::vector<Box> to_boxes(const Boxes& pairs) {
  std::vector<Box> boxes;
  boxes.reserve(pairs.size());
  for (const auto& [offsets, sizes] : pairs) boxes.push_back({offsets, sizes});
  return boxes;
}

nb::tuple match(const Checkpoint& self, Session& session, const State& target,
                const MatchOptions& options) {
  MatchReport match_report;
  const auto result =
      without_gil([&] { return self.match(session, target, options, match_report); });
  session.warn(match_report.warnings);
  return nb::make_tuple(from_result(result), find_aliases(target, result),
                        to_texts(match_report.missing), to_texts(match_report.unexpected),
                        to_texts(match_report.skipped));
}

std::vector<int> choose_versions(const Checkpoint& self, Session& session,
                                 const std::vector<std::pair<int, Boxes>>& wanted,
                                 const FromRank& from_rank) {
  std::vector<std::pair<int, std::vector<Box>>> converted;
  converted.reserve(wanted.size());
  for (const auto& [array, boxes] : wanted) converted.emplace_back(array, to_boxes(boxes));
  return without_gil(
      [&] { return agree_on_versions(session, self.manifest(), converted, from_rank); });
}

nb::list find_opaque(Checkpoint& self, Session& session,
                     const std::vector<std::pair<int, Boxes>>& wanted, std::int64_t memory) {
  const Manifest& manifest = self.manifest();
  Destinations destinations;
  for (const auto& [source, boxes] : wanted) {
    destinations.sources.push_back(source);
    LocalArray& array = destinations.arrays.emplace_back();
    array.dtype = manifest.arrays.at(source).dtype;
    array.shape = manifest.layout_of(source).shape;
    for (const auto& [offsets, sizes] : boxes) {
      array.shards.push_back({{offsets, sizes}, array.dtype, nullptr, {}});
    }
  }
  const auto pair_of = [](const Box& box) { return std::pair(box.offsets, box.sizes); };
  const auto found = without_gil([&] { return self.find_opaque(session, destinations, memory); });
  nb::list all;
  for (const std::vector<Overlap>& overlaps : found) {
    nb::list one;
    for (const auto& [shard, id, part, is_opaque] : overlaps) {
      one.append(
          nb::make_tuple(shard, id.piece, pair_of(manifest.box_of(id)), pair_of(part), is_opaque));
    }
    all.append(one);
  }
  return all;
}

void read(Checkpoint& self, Session& session, std::vector<int> sources, nb::handle arrays,
          nb::handle stager, std::int64_t memory) {
  const Destinations destinations{to_arrays(arrays), std::move(sources)};
  PythonStager python_stager(stager);
  without_gil([&] { self.read(session, destinations, &python_stager, memory); });
}

void read_items(Checkpoint& self, Session& session, const std::vector<std::pair<int, int>>& pieces,
                const nb::callable& take, std::int64_t memory) {
  std::vector<PieceId> ids;
  ids.reserve(pieces.size());
  for (const auto& [array, piece] : pieces) ids.push_back({array, piece});
  without_gil([&] {
    self.read_items(session, ids, memory, [&](std::size_t position, std::string item) {
      const nb::gil_scoped_acquire gil;
      const nb::bytes bytes = to_bytes(item);
      std::string().swap(item);  // it may be large
      take(position, bytes);
    });
  });
}

nb::list listed(const Checkpoint& self) {
  nb::list found;
  for (const Node& node : self.manifest().nodes) {
    if (node.array != kNone && node.dcp_name) {
      found.append(nb::make_tuple(to_text(*node.dcp_name), node.kind, node.array));
    }
  }
  return found;
}

nb::list leaves_by_name(Checkpoint& self) {
  nb::list found;
  for (const Leaf& leaf : list_unambiguous_leaves(self.manifest(), self.tree())) {
    found.append(
        nb::make_tuple(to_text(leaf.name), self.manifest().nodes[leaf.node].kind, leaf.array));
  }
  return found;
}

void bind_match_options(const nb::module_& module) {
  nb::class_<MatchOptions>(module, "MatchOptions")
      .def(nb::init<>())
      .def_rw("ignores_missing", &MatchOptions::ignores_missing)
      .def_rw("ignores_unexpected", &MatchOptions::ignores_unexpected)
      .def_rw("cast", &MatchOptions::cast)
      .def_rw("per_rank", &MatchOptions::per_rank)
      .def_rw("from_rank", &MatchOptions::from_rank, nb::arg().none())
      .def_rw("policy", &MatchOptions::policy)
      .def_rw("lists_all", &MatchOptions::lists_all);
}

}  // namespace

void bind_load(nb::module_& module) {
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
  nb::class_<StepChoice>(module, "StepChoice")
      .def_static("unstated", [] { return StepChoice{}; })
      .def_static("latest", [] { return StepChoice{StepChoice::Kind::Latest}; })
      .def_static("best", [] { return StepChoice{StepChoice::Kind::Best}; })
      .def_static("numbered",
                  [](std::int64_t step) { return StepChoice{StepChoice::Kind::Numbered, step}; });
  bind_match_options(module);
  nb::class_<Checkpoint> checkpoint(module, "Checkpoint");
  bind_optimizers(checkpoint);
  checkpoint
      .def(
          "__init__",
          [](Checkpoint* self, Session& session, Store& store, Prefer prefer,
             const std::optional<StepChoice>& step) {
            new (self) Checkpoint(store, without_gil([&] {
                                    return step ? resolve_path(session, store, *step, prefer)
                                                : resolve_checkpoint(session, store, prefer);
                                  }));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::keep_alive<1, 3>())
      .def_prop_ro("path", [](const Checkpoint& self) { return to_bytes(self.path()); })
      .def_prop_ro("has_second_checkpoint", &Checkpoint::has_second_checkpoint)
      .def_prop_ro("may_have_opaque_pieces", &Checkpoint::may_have_opaque_pieces)
      .def("entry_names",
           [](const Checkpoint& self) { return to_texts(entry_names(self.manifest().nodes)); })
      .def(
          "select",
          [](Checkpoint& self, decltype(Selection::names) names,
             decltype(Selection::renames) renames, std::vector<std::string> excluded) {
            self.select({std::move(names), std::move(renames), std::move(excluded)});
          },
          nb::arg().none(), nb::arg(), nb::arg())
      .def("match", match)
      .def("choose_versions", choose_versions, nb::arg(), nb::arg(), nb::arg().none())
      .def(
          "finish_checks",
          [](Checkpoint& self, Session& session, std::int64_t memory) {
            return self.finish_checks(session, memory);
          },
          NoGil())
      .def("find_opaque", find_opaque)
      .def("read", read)
      .def("read_items", read_items)
      .def("describe",
           [](const Checkpoint& self, int number) {
             const Array& array = self.manifest().arrays.at(number);
             self.manifest().require_known_dtype(number);
             return std::pair(std::string(array.dtype->name),
                              self.manifest().layout_of(number).shape);
           })
      .def("listed", listed)
      .def("leaves_by_name", leaves_by_name)
      .def("present_to_planner",
           [](Checkpoint& self, const Session& session, bool with_containers) {
             return to_bytes(
                 without_gil([&] { return self.present_to_planner(session, with_containers); }));
           });
  module.def("require_stored_whole",
             [](const std::string& name, const Dims& shape, const Boxes& chunks) {
               require_stored_whole(name, shape, to_boxes(chunks));
             });
}

}  // namespace shardkeep::bindings
