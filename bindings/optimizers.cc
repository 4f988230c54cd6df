#include "optimizers.h"

#include <algorithm>

#include "load/match/parameters.h"

namespace shardkeep::bindings {
namespace {

using PlaceTuple = std::tuple<std::string, std::string, int, int>;
using LiveTuple = std::tuple<std::vector<PlaceTuple>, std::string, int>;
using ListedTuple = std::tuple<std::string, bool, std::string, int, int>;

int rank_if_same_world(const Checkpoint& checkpoint, const Session& session) {
  return session.size() == checkpoint.manifest().world_size ? session.rank() : kNone;
}

std::vector<std::pair<int, int>> pair_up(Checkpoint& self, const Session& session, int node,
                                         const std::vector<ListedTuple>& listed,
                                         const std::vector<LiveTuple>& live) {
  SavedOptimizer saved{&self.manifest(),
                       &self.tree(),
                       &self.original_nodes(),
                       node,
                       {},
                       rank_if_same_world(self, session)};
  for (const ListedTuple& one : listed) {
    saved.listed.push_back(std::make_from_tuple<ListedParameter>(one));
  }
  std::vector<LiveParameter> parameters;
  for (const auto& [places, own_name, group] : live) {
    LiveParameter& parameter =
        parameters.emplace_back(std::vector<ParameterPlace>{}, own_name, group);
    for (const PlaceTuple& place : places) {
      parameter.places.push_back(std::make_from_tuple<ParameterPlace>(place));
    }
  }
  std::vector<std::pair<int, int>> pairs;
  for (const auto& [position, entry] : pair_parameters(saved, parameters)) {
    pairs.emplace_back(position, entry);
  }
  return pairs;
}

nb::tuple describe_node(const Checkpoint& self, int number) {
  const Node& node = self.manifest().nodes.at(number);
  // Python knows no Differs, and to it both kinds of node with versions are alike.
  const NodeKind kind = has_versions(node.kind) ? NodeKind::PerRank : node.kind;
  return nb::make_tuple(from_key(node.key), kind, node.array, to_text(node.note), node.is_left_out);
}

}  // namespace

void bind_optimizers(nb::class_<Checkpoint>& checkpoint) {
  checkpoint
      .def_prop_ro(
          "is_stock",
          [](const Checkpoint& self) { return self.manifest().format == Format::StockDcp; })
      .def_prop_ro("may_have_optimizers",
                   [](const Checkpoint& self) {
                     return std::ranges::any_of(self.manifest().nodes, [](const Node& node) {
                       return node.key.text == "param_groups";
                     });
                   })
      .def("counterparts",
           [](const Checkpoint& self, const Session& session, const State& target,
              const MatchOptions& options) {
             return match_state(self.manifest(), target, {session.rank(), session.size()}, options)
                 .counterparts;
           })
      .def("node", describe_node)
      .def("original_key",
           [](const Checkpoint& self, int node) {
             const int origin = self.manifest().nodes.at(node).origin;
             return to_text(self.original_nodes()[origin == kNone ? node : origin].key.text);
           })
      .def("children", [](Checkpoint& self, int node) { return self.tree().children(node); })
      .def("is_own",
           [](const Checkpoint& self, const Session& session, int node) {
             return self.manifest().is_held_by(node, rank_if_same_world(self, session));
           })
      .def("list_stages",
           [](Checkpoint& self, const Session& session, const std::vector<int>& nodes) {
             return from_result(list_stages(self.manifest(), self.tree(), nodes,
                                            rank_if_same_world(self, session)));
           })
      .def("pair_parameters", pair_up)
      .def("sharded_axes",
           [](const Checkpoint& self, int array) { return sharded_axes(self.manifest(), array); });
}

}  // namespace shardkeep::bindings
