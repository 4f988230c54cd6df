"""Matches each optimizer in the tree of a load with the saved one, parameter by parameter.

The saved groups are read first, as they list the parameters. The optimizer's node then gets a child
for each of its parameters under the key that it was saved with, and the load goes on as any other.
At the end, the loaded moments go to load_state_dict under the optimizer's own keys again.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from shardkeep import _core
from shardkeep._core import Fit, Kind
from shardkeep._errors import MismatchError, naming
from shardkeep._optimizers import outside
from shardkeep._optimizers.groups import MatchedGroups, SavedGroups
from shardkeep._optimizers.names import ParameterNames, Place, names_outside_the_state
from shardkeep._runtime.collective import Call
from shardkeep._tree import containers
from shardkeep._tree.decoder import Decoder
from shardkeep._tree.held import optimizers_held_by
from shardkeep._tree.live_optimizer import LiveOptimizer, Parameter, options_of
from shardkeep._tree.result import CoreResultNode, Result, ResultNode
from shardkeep._tree.tree import NONE, Tree

if TYPE_CHECKING:
    from shardkeep._optimizers.moments import Moment

# For each live parameter, where the saved optimizer has it.
_Pairs: TypeAlias = list[_core.Checkpoint.ParameterPair]
# The saved nodes of an optimizer's "state", "param_groups" and any other parts, by key.
_Parts: TypeAlias = dict[Any, int]

_STANDARD_PARTS = ("state", "param_groups")
# How the note begins on a parameter's entry that a layout map has made.
_MAPPED_ENTRY = "moments of "
# In place of a saved key, for a parameter that had no moments when it was saved.
_NO_STATE = object()

_ADAM = "step exp_avg exp_avg_sq"
# What torch's own optimizers keep for every parameter that they have updated. All but the scalars
# have the parameter's shape.
_TORCH_MOMENTS = {
    "Adadelta": "step square_avg acc_delta",
    "Adagrad": "step sum",
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "Adamax": "step exp_avg exp_inf",
    "ASGD": "step eta mu ax",
    "Muon": "momentum_buffer",
    "NAdam": f"{_ADAM} mu_product",
    "RAdam": _ADAM,
    "RMSprop": "step square_avg",
    "Rprop": "step prev step_size",
    "SGD": "momentum_buffer",
    "SparseAdam": _ADAM,
}


class _Entry(NamedTuple):
    """A parameter that has saved moments."""

    live: LiveOptimizer
    parameter: Parameter
    optimizer_node: int
    # Its weight: the node in the state, and the saved one. Either may be NONE.
    weight: int
    saved_weight: int


class OptimizerLoads:
    """All optimizers of one load.

    The constructor fills in the optimizers' nodes in the tree. It is collective, also on a rank
    that has no optimizer. It raises MismatchError, with the optimizer's key, wherever a parameter
    might get another's moments or options. No optimizer changes before the result is built.

    Args:
        counterparts: Gives the saved node for each node of the tree so far.
        read_tree: Reads the nodes of a result into new objects. Collective.
        cast: Let torch give the moments the dtypes of their parameters.
    """

    def __init__(
        self,
        call: Call,
        checkpoint: _core.Checkpoint,
        tree: Tree,
        decoder: Decoder,
        counterparts: Callable[[], list[int]],
        read_tree: Callable[[list[CoreResultNode]], Any],
        *,
        cast: bool,
    ) -> None:
        self._call, self._checkpoint, self._tree, self._decoder = call, checkpoint, tree, decoder
        self._cast = cast
        self._node = checkpoint.node
        self._entries: dict[int, _Entry] = {}  # by their node in the tree
        self._saved = counterparts() if tree.optimizers else []
        parts = {number: self._saved_parts(number) for number in tree.optimizers}
        with_groups = [number for number in parts if "param_groups" in parts[number]]
        stages = []
        if checkpoint.may_have_optimizers:  # the same on all ranks
            lists = [parts[number]["param_groups"] for number in with_groups]
            stages = read_tree(checkpoint.list_stages(call.session, lists))
        for number, groups in zip(with_groups, stages, strict=True):
            with naming(functools.partial(tree.name, number)):
                self._add_by_parameter(number, parts[number], SavedGroups(groups))
        for number in parts.keys() - set(with_groups):
            self._add_as_it_is(number, parts[number])

    def parameter_nodes(self) -> list[tuple[int, int]]:
        """Pairs of a parameter's entry and its weight, where that is a tensor of the tree."""
        return [
            (node, entry.weight)
            for node, entry in self._entries.items()
            if entry.weight != NONE and self._tree.nodes[entry.weight].kind is Kind.TENSOR
        ]

    def find_moments(self, result: Result) -> "dict[int, Moment]":
        """The tensors of all optimizers, by node of the result.

        Raises MismatchError if a parameter lacks a moment, or has one of the wrong shape.
        """
        if not self._entries:
            return {}
        found = {}
        for top in result.nodes:
            if (entry := self._entries.get(top.target)) is None or top.is_kept:
                continue
            with naming(functools.partial(self._tree.name, entry.optimizer_node)):
                fields = {child.key: child for child in result.children(top)}
                usual = self._require_usual_moments(entry, str(top.key), fields)
                for leaf in result.tensors_below(top):
                    is_usual = leaf.parent == top.number and leaf.key in usual
                    found[leaf.number] = self._moment(entry, str(top.key), leaf, is_usual)
        return found

    @functools.cached_property
    def _names(self) -> ParameterNames:
        return ParameterNames(self._tree)

    def _saved_parts(self, number: int) -> _Parts:
        """The parts of an optimizer's saved node. Empty unless that is a mapping to be loaded."""
        saved = self._saved[number]
        if not self._is_loaded(number) or not self._node(saved).is_mapping:
            return {}
        return {self._node(child).key: child for child in self._checkpoint.children(saved)}

    def _is_loaded(self, number: int) -> bool:
        """Whether a node of the tree was saved, and is not left out."""
        return self._saved[number] != NONE and not self._node(self._saved[number]).is_left_out

    def _add_as_it_is(self, number: int, parts: _Parts) -> None:
        """Fills in an optimizer that has no saved groups, to be matched as any other object is."""
        tree, name = self._tree, self._tree.name(number)
        if any(str(key).startswith("param_groups.") for key in parts):
            raise MismatchError(
                f"'{name}' was saved with flatten_optimizer_state_dict=True; load it into what "
                "torch's get_optimizer_state_dict gives with that option",
                key=name,
            )
        live = tree.optimizers[number]
        tree.fill_in(number, live.state_dict)
        tree.nodes[number].restore = functools.partial(live.load, keeps_dtypes=not self._cast)

    def _add_by_parameter(self, number: int, parts: _Parts, saved_groups: SavedGroups) -> None:
        """Fills in an optimizer, with the keys under which its parameters were saved."""
        tree, live = self._tree, self._tree.optimizers[number]
        places, pairs = self._pair_parameters(number, saved_groups)
        groups = self._match_groups(number, parts, saved_groups, pairs)
        if "state" in parts and not self._node(parts["state"]).is_left_out:
            by_saved_key = {
                saved_groups.listed[pair.listed].key: parameter.tensor
                for parameter, pair in zip(live.parameters, pairs, strict=True)
                if pair.listed != NONE
            }
            outside.require_unmoved(self._node(parts["state"]).note, by_saved_key)

        tree.fill_in(number, {k: v for k, v in live.state_dict.items() if k not in _STANDARD_PARTS})
        tree.add_child(number, "param_groups", None, Fit.IGNORED)
        state = tree.add_child(number, "state", {}, Fit.EXACT)
        # From a key of the optimizer's own to the saved one. Other keys keep what they have.
        saved_keys: dict[Any, Any] = {}
        if "state" not in parts or not self._node(parts["state"]).is_left_out:
            saved_keys = self._add_entries(state, places, pairs)
            for key in self._other_keys(live, parts, saved_groups, pairs):
                saved_keys[key] = key
                tree.add_child(state, key, live.state_dict["state"].get(key), Fit.REPLACED)
        tree.nodes[number].restore = functools.partial(self._restore, live, saved_keys, groups)

    def _pair_parameters(self, number: int, saved: SavedGroups) -> tuple[list[list[Place]], _Pairs]:
        """For each parameter of an optimizer: its places in the state, and its saved partner."""
        live = self._tree.optimizers[number]
        live.parameters = [self._with_tensor(parameter) for parameter in live.parameters]
        places = [self._names.places_of(parameter.tensor) for parameter in live.parameters]
        if not any(places) and not any(parameter.own_name for parameter in live.parameters):
            live.parameters = _named_from_outside(live.parameters, saved)

        def for_core(place: Place) -> _core.Checkpoint.ParameterPlace:
            return _core.Checkpoint.ParameterPlace(
                module=place.module,
                name=place.name,
                target=place.node,
                saved=self._saved_weight(place),
            )

        described = [
            _core.Checkpoint.LiveParameter(
                places=list(map(for_core, some)), own_name=one.own_name, group=one.group
            )
            for one, some in zip(live.parameters, places, strict=True)
        ]
        return places, self._checkpoint.pair_parameters(
            self._call.session, self._saved[number], saved.listed, described
        )

    def _add_entries(self, state: int, places: list[list[Place]], pairs: _Pairs) -> dict[Any, Any]:
        """Adds this rank's parameters below an optimizer's "state". Returns their saved keys."""
        tree, number = self._tree, self._tree.nodes[state].parent
        live = tree.optimizers[number]
        saved_keys: dict[Any, Any] = {}
        for parameter, some, pair in zip(live.parameters, places, pairs, strict=True):
            if not parameter.is_local:
                continue
            if pair.entry != NONE:
                saved_keys[parameter.key] = key = self._key_of(pair.entry)
                present = live.state_dict["state"].get(parameter.key, {})
                node = tree.add_child(state, key, present, Fit.REPLACED)
                weight = next((p for p in some if self._saved_weight(p) != NONE), None)
                where = (NONE, NONE) if weight is None else (weight.node, self._saved[weight.node])
                self._entries[node] = _Entry(live, parameter, number, *where)
            elif pair.listed != NONE:
                saved_keys[parameter.key] = _NO_STATE
            else:
                # The match reports a new parameter as missing, through a node that finds nothing.
                name = some[0].name if some else parameter.own_name or parameter.key
                node = tree.add_child(state, name, None, Fit.UNSAVED)
                tree.nodes[node].key = ("new", name)  # a renamed parameter may have had that name
        return saved_keys

    def _with_tensor(self, parameter: Parameter) -> Parameter:
        """Finds the tensor of a parameter that has only a name, if one module has that name."""
        named = self._names.by_name.get(parameter.own_name, [])
        is_clear = parameter.tensor is None and len(named) == 1
        return parameter._replace(tensor=named[0]) if is_clear else parameter

    def _saved_weight(self, place: Place) -> int:
        """The saved tensor that fills the weight at this place, or NONE."""
        return NONE if place.node == NONE else self._saved[place.node]

    def _key_of(self, saved: int) -> Any:
        return containers.decode_key(self._node(saved).key, self._decoder)

    def _other_keys(
        self, live: LiveOptimizer, parts: _Parts, groups: SavedGroups, pairs: _Pairs
    ) -> list[Any]:
        """The keys in "state" that belong to no parameter, such as a count of steps."""
        listed, paired = {one.key for one in groups.listed}, {pair.entry for pair in pairs}
        keys = []
        for entry in self._checkpoint.children(parts["state"]) if "state" in parts else ():
            is_mapped = self._node(entry).note.startswith(_MAPPED_ENTRY)
            if entry in paired or is_mapped or self._node(entry).original_key in listed:
                continue
            key = self._key_of(entry)
            # Stock DCP keeps just one pipeline stage's groups, and so may not list a parameter.
            may_be_moments = self._checkpoint.is_stock and self._node(entry).is_mapping
            if not may_be_moments or key in live.state_dict["state"]:
                keys.append(key)
        return keys

    def _match_groups(
        self, number: int, parts: _Parts, saved: SavedGroups, pairs: _Pairs
    ) -> MatchedGroups:
        """Gives each live group its saved options. Raises if any state could be misplaced."""
        live, name = self._tree.optimizers[number], self._tree.name(number, root="")
        prefix = f"{name}." if name else ""
        positions = [pair.listed for pair in pairs]
        groups = MatchedGroups(live, saved, positions)
        groups.require_same_kind()
        groups.require_agreement(prefix)
        is_in_order = positions == list(range(len(pairs)))
        if not is_in_order and (ordered := self._state_in_order(live, parts, saved)):
            raise MismatchError(
                f"its parameters are not those that were saved, in their order, and {ordered} "
                "follows that order; build the model and the optimizer as they were built then"
            )
        unlisted = [pair.entry for pair in pairs if pair.listed == NONE and pair.entry != NONE]
        if unlisted and not self._node(parts["param_groups"]).is_left_out:
            raise MismatchError(
                f"the checkpoint has moments for '{self._key_of(unlisted[0])}', but not the "
                "options of its group, as stock DCP keeps those of one pipeline stage only; keep "
                f'this optimizer\'s options with exclude="{prefix}param_groups"'
            )
        if not groups.have_kept_their_order and (scheduler := self._scheduler_of(live)):
            raise MismatchError(
                f"its groups are not those that were saved, in their order, and '{scheduler}' "
                "keeps a learning rate for each by its position; build the groups as they were "
                f"built then, or start a new schedule with "
                f'exclude=["{scheduler}", "{prefix}param_groups"]'
            )
        has_saved = self._checkpoint.is_saved_by_this_rank(
            self._call.session, parts["param_groups"]
        )
        if len(saved.stages) > 1 and not has_saved and saved.differ_for_one_parameter():
            self._call.warn(
                f"'{prefix}param_groups' differed between the ranks that saved them; ranks without "
                "a version of their own get the lowest rank's"
            )
        return groups

    def _state_in_order(self, live: LiveOptimizer, parts: _Parts, saved: SavedGroups) -> str | None:
        """For a message: what the saved optimizer may keep in the order of its parameters."""
        if isinstance(live.stepper, sys.modules["torch"].optim.LBFGS):
            return "its history"
        for key, part in parts.items():
            is_loaded = key not in _STANDARD_PARTS and not self._node(part).is_left_out
            if is_loaded and not live.has_own_keys and self._checkpoint.children(part):
                return f"its '{key}'"
        for group in saved.stages[0]:
            for key, option in options_of(group).items():
                is_list = isinstance(option, list) and key != "betas"
                if is_list and len(option) == len(group["params"]) > 1:
                    return f"the option '{key}'"
        return None

    def _scheduler_of(self, live: LiveOptimizer) -> str | None:
        """The name of this optimizer's scheduler, if one is loaded too.

        Any object counts that holds the optimizer, and has a list with an item for each group.
        """
        tree, count = self._tree, len(live.state_dict["param_groups"])
        own = {id(one) for one in (live.optimizer, *optimizers_held_by(live.optimizer))}
        for top in reversed(tree.statefuls):
            if top in tree.optimizers or top in tree.modules or top >= len(self._saved):
                continue
            contents = (tree.nodes[number].content for number in tree.subtree(top))
            if (
                self._is_loaded(top)
                and any(isinstance(one, list) and len(one) == count for one in contents)
                and not own.isdisjoint(map(id, optimizers_held_by(tree.nodes[top].stateful)))
            ):
                return tree.name(top)
        return None

    def _require_usual_moments(
        self, entry: _Entry, name: str, fields: Mapping[Any, Any]
    ) -> list[str]:
        """Returns the moments that this kind of optimizer keeps. Raises if `fields` lacks one."""
        kind = type(entry.live.stepper)
        is_torchs = kind.__module__.startswith("torch.optim") and fields
        usual = _TORCH_MOMENTS.get(kind.__name__, "").split() if is_torchs else []
        if lacking := [field for field in usual if field not in fields]:
            raise MismatchError(
                f"the checkpoint has no '{lacking[0]}' for parameter {name}, which {kind.__name__} "
                "needs; use the kind of optimizer that was saved, or leave it out"
            )
        return usual

    def _moment(self, entry: _Entry, name: str, leaf: ResultNode, is_usual: bool) -> "Moment":
        """Describes one tensor of a parameter's entry. Raises if its shape cannot be right."""
        from shardkeep._optimizers import moments

        parameter, note = entry.parameter.tensor, self._node(leaf.saved).note
        if not moments.has_shape(parameter):
            # A sharded moment can be made only beside its parameter.
            is_lost = parameter is None and note.startswith(moments.SHARDED)
            note = moments.SHARDED if is_lost else ""
            return moments.Moment(entry.live.stepper, parameter=None, key=leaf.key, note=note)
        shape = self._checkpoint.describe(leaf.array)[1]
        has_its_shape = shape == list(parameter.shape)
        if not has_its_shape and (note == moments.LIKE or (is_usual and shape)):
            raise MismatchError(
                f"'{leaf.key}' of parameter {name} has the shape {tuple(shape)} in the checkpoint, "
                f"but that parameter is {tuple(parameter.shape)} here; build the model and the "
                "optimizer as they were built then, or leave these moments out with exclude="
            )
        weight = NONE if entry.saved_weight == NONE else self._node(entry.saved_weight).array
        if not note and not is_usual and shape and weight != NONE:
            axes = map(self._checkpoint.sharded_axes, (leaf.array, weight))
            note = moments.note_from_chunks(*axes, has_its_shape=has_its_shape)
        return moments.Moment(entry.live.stepper, parameter, leaf.key, note)

    def _restore(
        self, live: LiveOptimizer, saved_keys: dict[Any, Any], groups: MatchedGroups, loaded: Any
    ) -> None:
        """Gives an optimizer its loaded state, under its own keys again."""
        state = {k: v for k, v in live.state_dict["state"].items() if k not in saved_keys}
        state |= {
            own: loaded["state"][key] for own, key in saved_keys.items() if key is not _NO_STATE
        }
        state_dict = {**loaded, "state": state, "param_groups": groups.to_load()}
        live.load(state_dict, keeps_dtypes=not self._cast)


def _named_from_outside(parameters: list[Parameter], saved: SavedGroups) -> list[Parameter]:
    """Names the parameters of an optimizer that is loaded without its model, if they were saved by
    name."""
    saved_names = {one.key for one in saved.listed if not one.is_position}
    if not saved_names:
        return parameters
    names = names_outside_the_state([one.tensor for one in parameters], saved_names)
    return [one._replace(own_name=names.get(id(one.tensor), "")) for one in parameters]
