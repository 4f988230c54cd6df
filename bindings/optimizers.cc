// The methods of Checkpoint that python/shardkeep/_optimizers/ uses, and their structs.
#include "optimizers.h"

#include <algorithm>

#include "load/match/parameters.h"
#include "load/match/saved_optimizer.h"

namespace shardkeep::bindings {
namespace {

using nb::literals::operator""_a;

/// What Python sees of a node of the saved tree.
struct SavedNode {
  Key key;
  nb::str original_key;
  bool is_mapping;
  int array;
  nb::str note;
  bool is_left_out;
};

SavedNode describe_node(const Checkpoint& self, int number) {
  const Node& node = self.manifest().nodes.at(number);
  const Node& original = self.original_nodes()[node.origin == kNone ? number : node.origin];
  return {.key = node.key,
          .original_key = to_text(original.key.text),
          .is_mapping = node.kind == NodeKind::Mapping,
          .array = node.array,
          .note = to_text(node.note),
          .is_left_out = node.is_left_out};
}

/// At another world size, a rank's number says nothing of what it saved.
int rank_if_same_world(const Checkpoint& checkpoint, const Session& session) {
  return session.size() == checkpoint.manifest().world_size ? session.rank() : kNone;
}

void bind_optimizer_structs(nb::handle scope) {
  nb::class_<SavedNode>(scope, "SavedNode")
      .def_prop_ro(
          "key", [](const SavedNode& self) { return from_key(self.key); },
          nb::sig("def key(self, /) -> str | tuple[KeyKind, str, str]"))
      .def_ro("original_key", &SavedNode::original_key, "The text of its key before any rename.")
      .def_ro("is_mapping", &SavedNode::is_mapping)
      .def_ro("array", &SavedNode::array)
      .def_ro("note", &SavedNode::note)
      .def_ro("is_left_out", &SavedNode::is_left_out);
  nb::class_<ListedParameter>(scope, "ListedParameter")
      .def(nb::init<std::string, bool, std::string, int, int>(), nb::kw_only(), "key"_a,
           "is_position"_a, "own_name"_a, "stage"_a, "group"_a)
      .def_ro("key", &ListedParameter::key)
      .def_ro("is_position", &ListedParameter::is_position)
      .def_ro("stage", &ListedParameter::stage)
      .def_ro("group", &ListedParameter::group);
  nb::class_<ParameterPlace>(scope, "ParameterPlace")
      .def(nb::init<std::string, std::string, int, int>(), nb::kw_only(), "module"_a, "name"_a,
           "target"_a, "saved"_a);
  nb::class_<LiveParameter>(scope, "LiveParameter")
      .def(nb::init<std::vector<ParameterPlace>, std::string, int>(), nb::kw_only(), "places"_a,
           "own_name"_a, "group"_a);
  nb::class_<ParameterPair>(scope, "ParameterPair")
      .def_ro("listed", &ParameterPair::listed)
      .def_ro("entry", &ParameterPair::entry);
}

}  // namespace

void bind_optimizers(nb::class_<Checkpoint>& checkpoint) {
  bind_optimizer_structs(checkpoint);
  checkpoint
      .def_prop_ro(
          "is_stock",
          [](const Checkpoint& self) { return traits_of(self.manifest().format).is_stock_dcp; })
      .def_prop_ro("may_have_optimizers",
                   [](const Checkpoint& self) {
                     return std::ranges::any_of(self.manifest().nodes, [](const Node& node) {
                       return node.key.text == "param_groups";
                     });
                   })
      .def(
          "counterparts",
          [](const Checkpoint& self, const Session& session, const State& target,
             const MatchOptions& options) {
            const Loader loader{.rank = session.rank(), .world_size = session.size()};
            return match_state(self.manifest(), target, loader, options).counterparts;
          },
          "session"_a, "target"_a, "options"_a,
          "For each node of the state, the saved node that it stands for, or -1.")
      .def("node", describe_node, "node"_a)
      .def(
          "children", [](Checkpoint& self, int node) { return self.tree().children(node); },
          "node"_a)
      .def(
          "is_saved_by_this_rank",
          [](const Checkpoint& self, const Session& session, int node) {
            return self.manifest().is_held_by(node, rank_if_same_world(self, session));
          },
          "session"_a, "node"_a, "Always False at another world size.")
      .def(
          "list_stages",
          [](Checkpoint& self, const Session& session, const std::vector<int>& nodes) {
            return from_result(list_stages(self.manifest(), self.tree(), nodes,
                                           rank_if_same_world(self, session)));
          },
          "session"_a, "nodes"_a,
          nb::sig("def list_stages(self, session: Session, nodes: list[int]) -> list[tuple[int, "
                  "str | tuple[KeyKind, str, str], Kind, str, int, int, bool, int]]"))
      .def(
          "pair_parameters",
          [](Checkpoint& self, const Session& session, int node,
             std::vector<ListedParameter> listed, const std::vector<LiveParameter>& live) {
            return pair_parameters({.manifest = &self.manifest(),
                                    .tree = &self.tree(),
                                    .original = &self.original_nodes(),
                                    .node = node,
                                    .listed = std::move(listed),
                                    .rank = rank_if_same_world(self, session)},
                                   live);
          },
          "session"_a, "node"_a, "listed"_a, "live"_a)
      .def(
          "sharded_axes",
          [](const Checkpoint& self, int array) { return sharded_axes(self.manifest(), array); },
          "array"_a);
}

}  // namespace shardkeep::bindings
