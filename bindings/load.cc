#include "load.h"

#include "conversions.h"
#include "engine/checkpoint.h"
#include "plan/stock_plan.h"

namespace shardkeep::bindings {
namespace {

using Boxes = std::vector<std::pair<Dims, Dims>>;

nb::tuple match(const Checkpoint& self, Session& session, const State& target, bool partial,
                bool cast, PerRankPolicy per_rank, bool lenient, bool strict, bool lists_all) {
  Verdict verdict;
  const auto result = without_gil([&] {
    return self.match(session, target, {partial, cast, per_rank, lenient, strict, lists_all},
                      verdict);
  });
  session.warn(verdict.warnings);
  return nb::make_tuple(from_result(result), to_texts(verdict.missing),
                        to_texts(verdict.unexpected));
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

}  // namespace

void bind_load(nb::module_& module) {
  nb::enum_<PerRankPolicy>(module, "PerRankPolicy")
      .value("REFUSE", PerRankPolicy::Refuse)
      .value("SKIP", PerRankPolicy::Skip)
      .value("ALL", PerRankPolicy::All);
  nb::enum_<Prefer>(module, "Prefer")
      .value("NEITHER", Prefer::Neither)
      .value("OWN", Prefer::Own)
      .value("STOCK", Prefer::Stock)
      .value("SAFETENSORS", Prefer::Safetensors);
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(
          "__init__",
          [](Checkpoint* self, Session& session, Store& store, Prefer prefer) {
            new (self)
                Checkpoint(store, without_gil([&] { return survey(session, store, prefer); }));
          },
          nb::keep_alive<1, 3>())
      .def_prop_ro("has_rival", &Checkpoint::has_rival)
      .def_prop_ro("may_have_opaque_pieces", &Checkpoint::may_have_opaque_pieces)
      .def("entry_names",
           [](const Checkpoint& self) { return to_texts(entry_names(self.manifest().nodes)); })
      .def(
          "select",
          [](Checkpoint& self, decltype(Selection::names) names,
             decltype(Selection::renames) renames) {
            self.select({std::move(names), std::move(renames)});
          },
          nb::arg().none(), nb::arg())
      .def("match", match)
      .def("find_opaque", find_opaque)
      .def("read", read)
      .def("read_items", read_items)
      .def("describe",
           [](const Checkpoint& self, int number) {
             const Array& array = self.manifest().arrays.at(number);
             return std::pair(std::string(array.dtype->name),
                              self.manifest().layout_of(number).shape);
           })
      .def("listed", listed)
      .def("present_to_planner",
           [](Checkpoint& self, const Session& session, bool with_containers) {
             return to_bytes(
                 without_gil([&] { return self.present_to_planner(session, with_containers); }));
           });
  module.def("require_stored_whole",
             [](const std::string& name, const Dims& shape, const Boxes& chunks) {
               std::vector<Box> boxes;
               boxes.reserve(chunks.size());
               for (const auto& [offsets, sizes] : chunks) boxes.push_back({offsets, sizes});
               require_stored_whole(name, shape, boxes);
             });
}

}  // namespace shardkeep::bindings
