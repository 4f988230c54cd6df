"""Matches each optimizer in the tree of a load with the saved one, parameter by parameter.

The saved groups are read first, as they list the parameters. The optimizer's node then gets a child
for each of its parameters under the key that it was saved with, and the load goes on as any other.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from shardkeep import _core
from shardkeep._core import Fit, Kind
from shardkeep._errors import CheckpointError, naming
from shardkeep._optimizers.groups import MatchedGroups, SavedGroups
from shardkeep._optimizers.live import LiveOptimizer, Parameter, options_of
from shardkeep._optimizers.names import ParameterNames, Place, names_outside_the_state
from shardkeep._runtime.collective import Call
from shardkeep._tree import containers
from shardkeep._tree.decoder import Decoder
from shardkeep._tree.held import optimizers_held_by
from shardkeep._tree.result import Result
from shardkeep._tree.tree import NONE, Tree

if TYPE_CHECKING:
    from shardkeep._optimizers.moments import Moment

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


class SavedNode(NamedTuple):
    key: "_core._Key"
    kind: Kind
    array: int
    note: str
    is_left_out: bool


class _Entry(NamedTuple):
    """A parameter that has saved moments."""

    live: LiveOptimizer
    parameter: Parameter
    optimizer_node: int
    # Its weight: the node in the state, and the saved one. Either may be NONE.
    weight: int
    saved_weight: int


class OptimizerLoads:
    """All optimizers of one load. The constructor is collective, and completes the tree.

    `counterparts` gives the saved node for each node of the tree so far. `read_tree` is collective,
    and reads the nodes of a result into new objects.
    """

    def __init__(
        self,
        call: Call,
        checkpoint: _core.Checkpoint,
        tree: Tree,
        decoder: Decoder,
        counterparts: Callable[[], list[int]],
        read_tree: Callable[["list[_core._ResultNode]"], Any],
        *,
        cast: bool,
    ) -> None:
        self._call, self._checkpoint, self._tree, self._decoder = call, checkpoint, tree, decoder
        self._cast = cast
        self._entries: dict[int, _Entry] = {}  # by their node in the tree
        self._saved = counterparts() if tree.optimizers else []
        parts = {number: self._saved_parts(number) for number in tree.optimizers}
        usual = [number for number in parts if "param_groups" in parts[number]]
        stages = []
        if checkpoint.may_have_optimizers:
            lists = [parts[number]["param_groups"] for number in usual]
            stages = read_tree(checkpoint.list_stages(call.session, lists))
        self._names = ParameterNames(tree) if usual else None
        for number, groups in zip(usual, stages, strict=True):
            with naming(functools.partial(tree.name, number)):
                self._add(number, parts[number], SavedGroups(groups))
        for number in parts.keys() - set(usual):
            if any(str(key).startswith("param_groups.") for key in parts[number]):
                raise CheckpointError(
                    f"'{tree.name(number)}' was saved with flatten_optimizer_state_dict=True; load "
                    "it into what torch's get_optimizer_state_dict gives with that option"
                )
            live = tree.optimizers[number]
            tree.fill_in(number, live.state_dict)
            tree.nodes[number].restore = functools.partial(live.load, keeps_dtypes=not cast)

    def parameter_nodes(self) -> list[tuple[int, int]]:
        """Pairs of a parameter's entry and its weight, where that is a tensor of the tree."""
        return [
            (node, entry.weight)
            for node, entry in self._entries.items()
            if entry.weight != NONE and self._tree.nodes[entry.weight].kind is Kind.TENSOR
        ]

    def find_moments(self, result: Result) -> "dict[int, Moment]":
        """The tensors of all optimizers, by node of the result. Raises unless they fit."""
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

    def _node(self, saved: int) -> SavedNode:
        return SavedNode(*self._checkpoint.node(saved))

    def _saved_parts(self, number: int) -> dict[Any, int]:
        """The children of an optimizer's saved node, by key. None unless it is to be loaded."""
        saved = self._saved[number]
        if saved == NONE or self._node(saved).kind is not Kind.MAPPING:
            return {}
        children = [] if self._node(saved).is_left_out else self._checkpoint.children(saved)
        return {self._node(child).key: child for child in children}

    def _is_loaded(self, number: int) -> bool:
        return self._saved[number] != NONE and not self._node(self._saved[number]).is_left_out

    def _add(self, number: int, parts: dict[Any, int], saved_groups: SavedGroups) -> None:
        tree, session = self._tree, self._call.session
        live = tree.optimizers[number]
        parameters = [self._with_tensor(parameter) for parameter in live.parameters]
        assert self._names is not None
        places = [self._names.places_of(parameter.tensor) for parameter in parameters]
        if not any(places) and not any(parameter.own_name for parameter in parameters):
            parameters = _named_from_outside(parameters, saved_groups)
        live.parameters = parameters
        described = [
            ([(*place, self._saved_weight(place)) for place in some], one.own_name, one.group)
            for one, some in zip(parameters, places, strict=True)
        ]
        pairs = self._checkpoint.pair_parameters(
            session, self._saved[number], saved_groups.listed, described
        )
        groups = self._match_groups(number, parts, saved_groups, pairs)

        tree.fill_in(number, {k: v for k, v in live.state_dict.items() if k not in _OWN_PARTS})
        tree.add_child(number, "param_groups", None, Fit.IGNORED)
        own_state = live.state_dict["state"]
        state = tree.add_child(number, "state", {}, Fit.EXACT)
        is_left_out = "state" in parts and self._node(parts["state"]).is_left_out
        # From a key of the optimizer's own to the saved one. The others keep what they have.
        saved_keys: dict[Any, Any] = {}
        for parameter, some, (listed, entry) in zip(parameters, places, pairs, strict=True):
            if is_left_out or not parameter.is_local:
                continue
            if entry != NONE:
                saved_keys[parameter.key] = key = self._key_of(entry)
                node = tree.add_child(state, key, own_state.get(parameter.key, {}), Fit.REPLACED)
                weight = next((p for p in some if self._saved_weight(p) != NONE), None)
                where = (NONE, NONE) if weight is None else (weight.node, self._saved[weight.node])
                self._entries[node] = _Entry(live, parameter, number, *where)
            elif listed != NONE:
                saved_keys[parameter.key] = _NO_STATE
            else:
                name = some[0].name if some else parameter.own_name or parameter.key
                node = tree.add_child(state, name, None, Fit.UNSAVED)
                tree.nodes[node].key = ("new", name)  # a renamed parameter may have had that name
        if not is_left_out:
            for key in self._other_keys(live, parts, saved_groups, pairs):
                saved_keys[key] = key
                tree.add_child(state, key, own_state.get(key), Fit.REPLACED)
        tree.nodes[number].restore = functools.partial(self._restore, live, saved_keys, groups)

    def _with_tensor(self, parameter: Parameter) -> Parameter:
        """An optimizer that keys its state by name may mean the names of a module."""
        assert self._names is not None
        named = self._names.by_name.get(parameter.own_name, [])
        is_clear = parameter.tensor is None and len(named) == 1
        return parameter._replace(tensor=named[0]) if is_clear else parameter

    def _saved_weight(self, place: Place) -> int:
        return NONE if place.node == NONE else self._saved[place.node]

    def _key_of(self, saved: int) -> Any:
        return containers.decode_key(self._node(saved).key, self._decoder)

    def _other_keys(
        self, live: LiveOptimizer, parts: dict[Any, int], groups: SavedGroups, pairs: "_Pairs"
    ) -> list[Any]:
        """The keys in "state" that belong to no parameter, such as a count of steps."""
        listed, paired = {one.key for one in groups.listed}, {entry for _, entry in pairs}
        keys = []
        for entry in self._checkpoint.children(parts["state"]) if "state" in parts else ():
            if entry in paired or self._checkpoint.original_key(entry) in listed:
                continue
            key = self._key_of(entry)
            # Stock DCP keeps just one pipeline stage's groups, and so may not list a parameter.
            may_be_moments = self._checkpoint.is_stock and self._node(entry).kind is Kind.MAPPING
            if not may_be_moments or key in live.state_dict["state"]:
                keys.append(key)
        return keys

    def _match_groups(
        self, number: int, parts: dict[Any, int], saved: SavedGroups, pairs: "_Pairs"
    ) -> MatchedGroups:
        live, name = self._tree.optimizers[number], self._tree.name(number, root="")
        prefix = f"{name}." if name else ""
        partners = [None if listed == NONE else saved.listed[listed] for listed, _ in pairs]
        groups = MatchedGroups(live, saved, partners)
        groups.require_same_kind()
        groups.require_agreement(prefix)
        is_in_order = [listed for listed, _ in pairs] == list(range(len(pairs)))
        if not is_in_order and (ordered := self._state_in_order(live, parts, saved)):
            raise CheckpointError(
                f"its parameters are not those that were saved, in their order, and {ordered} "
                "follows that order; build the model and the optimizer as they were built then"
            )
        unlisted = [entry for listed, entry in pairs if listed == NONE and entry != NONE]
        if unlisted and not self._node(parts["param_groups"]).is_left_out:
            raise CheckpointError(
                f"the checkpoint has moments for '{self._key_of(unlisted[0])}', but not the "
                "options of its group, as stock DCP keeps those of one pipeline stage only; keep "
                f'this optimizer\'s options with exclude="{prefix}param_groups"'
            )
        if not groups.have_kept_their_order and (scheduler := self._scheduler_of(live)):
            raise CheckpointError(
                f"its groups are not those that were saved, in their order, and '{scheduler}' "
                "keeps a learning rate for each by its position; build the groups as they were "
                f"built then, or start a new schedule with "
                f'exclude=["{scheduler}", "{prefix}param_groups"]'
            )
        is_own = self._checkpoint.is_own(self._call.session, parts["param_groups"])
        if len(saved.stages) > 1 and not is_own and saved.differ_for_one_parameter():
            self._call.warn(
                f"'{prefix}param_groups' differed between the ranks that saved them; ranks without "
                "a version of their own get the lowest rank's"
            )
        return groups

    def _state_in_order(
        self, live: LiveOptimizer, parts: dict[Any, int], saved: SavedGroups
    ) -> str | None:
        """What, if anything, the saved optimizer may keep by the positions of its parameters."""
        if isinstance(live.stepper, sys.modules["torch"].optim.LBFGS):
            return "its history"
        for key, part in parts.items():
            is_loaded = key not in _OWN_PARTS and not self._node(part).is_left_out
            if is_loaded and not live.has_own_keys and self._checkpoint.children(part):
                return f"its '{key}'"
        for group in saved.stages[0]:
            for key, option in options_of(group).items():
                is_list = isinstance(option, list) and key != "betas"
                if is_list and len(option) == len(group["params"]) > 1:
                    return f"the option '{key}'"
        return None

    def _scheduler_of(self, live: LiveOptimizer) -> str | None:
        """The name of an object that is loaded too, holds this optimizer, and has a list with an
        item for each of its groups."""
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
        """Returns the moments that this kind of optimizer is known to keep."""
        kind = type(entry.live.stepper)
        is_torchs = kind.__module__.startswith("torch.optim") and fields
        usual = _TORCH_MOMENTS.get(kind.__name__, "").split() if is_torchs else []
        if lacking := [field for field in usual if field not in fields]:
            raise CheckpointError(
                f"the checkpoint has no '{lacking[0]}' for parameter {name}, which {kind.__name__} "
                "needs; use the kind of optimizer that was saved, or leave it out"
            )
        return usual

    def _moment(self, entry: _Entry, name: str, leaf: Any, is_usual: bool) -> "Moment":
        from shardkeep._optimizers import moments

        parameter, note = entry.parameter.tensor, self._node(leaf.saved).note
        if not moments.has_shape(parameter):
            is_lost = parameter is None and note.startswith(moments.SHARDED)
            return moments.Moment(entry.live.stepper, None, leaf.key, moments.SHARDED * is_lost)
        shape = self._checkpoint.describe(leaf.array)[1]
        has_its_shape = shape == list(parameter.shape)
        if not has_its_shape and (note == moments.LIKE or (is_usual and shape)):
            raise CheckpointError(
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
        state = {k: v for k, v in live.state_dict["state"].items() if k not in saved_keys}
        state |= {
            own: loaded["state"][key] for own, key in saved_keys.items() if key is not _NO_STATE
        }
        state_dict = {**loaded, "state": state, "param_groups": groups.to_load()}
        live.load(state_dict, keeps_dtypes=not self._cast)


def _named_from_outside(parameters: list[Parameter], saved: SavedGroups) -> list[Parameter]:
    """For an optimizer that is loaded without its model, from moments that were saved by name."""
    saved_names = {one.key for one in saved.listed if not one.is_position}
    if not saved_names:
        return parameters
    names = names_outside_the_state([one.tensor for one in parameters], saved_names)
    return [one._replace(own_name=names.get(id(one.tensor), "")) for one in parameters]


# For each live parameter: its position among the listed ones, and its saved entry.
_Pairs = list[tuple[int, int]]
_OWN_PARTS = ("state", "param_groups")
# In place of a saved key, for a parameter that had no moments when it was saved.
_NO_STATE = object()
