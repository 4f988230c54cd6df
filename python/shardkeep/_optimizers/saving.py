"""Puts each optimizer's state in the tree of a save, under the names of its parameters."""

import functools
import hashlib
import itertools
from collections import Counter, defaultdict
from typing import Any

from shardkeep import _core
from shardkeep._errors import naming
from shardkeep._optimizers import outside
from shardkeep._optimizers.names import ParameterNames, Place
from shardkeep._runtime.garbage_collection import collector_paused
from shardkeep._tree.live_optimizer import LiveOptimizer
from shardkeep._tree.tree import Tree

_MODULE, _DIGEST = "module ", "digest "


def add_optimizers(session: _core.Session, tree: Tree) -> None:
    """Fills in the tree's optimizers, and their notes. Collective, also on a rank that has none.

    A parameter's name is within its module, as in torch's get_state_dict. But if an optimizer has
    parameters of several modules, on any ranks, their names start at the root of the state.
    """
    names = ParameterNames(tree) if tree.optimizers else None
    places: dict[int, list[Place | None]] = {}
    outside_names: dict[int, dict[int, str]] = {}
    # What the ranks tell each other of each optimizer, by its name: the modules that name its
    # parameters, and a digest of the names of the other parameters.
    facts: set[tuple[str, str]] = set()
    for number, live in tree.optimizers.items():
        assert names is not None
        places[number] = _choose_places(live, names)
        facts |= {(tree.name(number), _MODULE + place.module) for place in places[number] if place}
        unnamed = _find_unnamed(live, places[number])
        outside_names[number] = outside.find_names(live.optimizer, unnamed)
        digest = hashlib.sha256(ascii(outside_names[number]).encode()).hexdigest()
        facts.add((tree.name(number), _DIGEST + digest[:32]))
    facts_of = defaultdict(list)
    for optimizer, fact in session.unite(sorted(facts)):
        facts_of[optimizer].append(fact)

    for number, live in tree.optimizers.items():
        known = facts_of[tree.name(number)]
        modules = [fact.removeprefix(_MODULE) for fact in known if fact.startswith(_MODULE)]
        if modules:
            tree.notes[number] = _core.OPTIMIZER_NOTE + (modules[0] if len(modules) == 1 else "")
        with naming(functools.partial(tree.name, number)):
            keys = _choose_keys(live, places[number], are_full=len(modules) > 1)
        # A node has one note for all ranks, and those of pipeline stages differ.
        do_ranks_agree = sum(fact.startswith(_DIGEST) for fact in known) == 1
        note = outside.to_note({keys[own]: name for own, name in outside_names[number].items()})
        _add(tree, number, live, keys, note if do_ranks_agree else "")


def _find_unnamed(live: LiveOptimizer, places: list[Place | None]) -> dict[int, Any]:
    """The parameters that neither the state nor the optimizer has a name for, by position."""
    return {
        parameter.key: parameter.tensor
        for parameter, place in zip(live.parameters, places, strict=True)
        if place is None and not parameter.own_name and isinstance(parameter.key, int)
    }


@collector_paused()
def _choose_places(live: LiveOptimizer, names: ParameterNames) -> list[Place | None]:
    """The place that names each parameter, or None. A tied one is named in the module that has the
    most of this optimizer's parameters."""
    if live.has_own_keys:
        return [None] * len(live.parameters)
    found = [names.places_of(parameter.tensor) for parameter in live.parameters]
    counts = Counter(module for some in found for module in {place.module for place in some})
    return [max(some, key=lambda place: counts[place.module], default=None) for some in found]


def _choose_keys(
    live: LiveOptimizer, places: list[Place | None], *, are_full: bool
) -> dict[Any, Any]:
    """From each parameter's key in the optimizer's own state dict to its key in the checkpoint.

    With `are_full`, names start at the root of the state.
    """
    keys = {}
    for parameter, place in zip(live.parameters, places, strict=True):
        if place is None:
            keys[parameter.key] = parameter.own_name or parameter.key
        else:
            has_prefix = are_full and place.module
            keys[parameter.key] = f"{place.module}.{place.name}" if has_prefix else place.name
    # A parameter without a unique name gets a number, rather than another's moments. The number
    # must not print like any name, and those in a ParameterList are digits.
    others = [key for key in live.state_dict["state"] if key not in keys]
    uses = Counter(key for key in [*keys.values(), *map(str, others)] if isinstance(key, str))
    for own, key in keys.items():
        if isinstance(own, int) and (not isinstance(key, str) or uses[key] > 1):
            keys[own] = next(n for n in itertools.count(own) if str(n) not in uses)
            uses[str(keys[own])] = 1
    return keys


@collector_paused()
def _add(
    tree: Tree, number: int, live: LiveOptimizer, keys: dict[Any, Any], state_note: str
) -> None:
    """Fills in one optimizer under these keys, and notes how each of its moments is laid out."""
    from shardkeep._optimizers import moments

    state = {keys.get(key, key): entry for key, entry in live.state_dict["state"].items()}
    groups = [
        {**group, "params": [keys[key] for key in group["params"]]}
        for group in live.state_dict["param_groups"]
    ]
    first = len(tree.nodes)
    tree.fill_in(number, {**live.state_dict, "state": state, "param_groups": groups})

    parameters = {keys[one.key]: one.tensor for one in live.parameters if one.tensor is not None}
    # For each node below "state": its parameter, and its keys below that parameter's entry.
    owners: dict[int, tuple[Any, tuple[Any, ...]]] = {}
    found: dict[int, moments.SavedMoment] = {}
    for at, node in enumerate(tree.nodes[first:], first):
        parent = tree.nodes[node.parent]
        if node.parent == number and node.key == "param_groups":
            tree.notes[at] = _core.GROUPS_NOTE
        elif node.parent == number and node.key == "state" and state_note:
            tree.notes[at] = state_note
        elif parent.parent == number and parent.key == "state" and node.key in parameters:
            owners[at] = parameters[node.key], ()
        elif node.parent in owners:
            parameter, path = owners[node.parent]
            owners[at] = parameter, (*path, node.key)
        if node.kind is _core.Kind.TENSOR and at in owners:
            found[at] = moments.SavedMoment(node.content, *owners[at])
    tree.notes.update(moments.notes_for(found))
