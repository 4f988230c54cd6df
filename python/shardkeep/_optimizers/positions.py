"""Guards the moments that an object keeps by position, where a load cannot rearrange them.

Such an object, a "holder", has an optimizer's state_dict() somewhere within its own. A save notes
on each weight its position in that optimizer, and a load requires the same of the live one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from shardkeep._errors import CheckpointError
from shardkeep._optimizers.names import ParameterNames
from shardkeep._state.held import optimizers_held_by
from shardkeep._state.tree import NONE, Tree

HOLDER_NOTE = "moments by position"
_POSITION_NOTE = "at position"


def find_holders(tree: Tree) -> list[int]:
    """The nodes of the Stateful objects whose own state lists parameters by their numbers."""
    others = set(tree.statefuls) - set(tree.modules) - tree.optimizers.keys()
    return [top for top in sorted(others) if any(_lists_positions(tree, top))]


def note_positions(tree: Tree, holders: list[int], names: ParameterNames) -> None:
    positions = defaultdict(set)
    for holder in holders:
        for position, _, weight in _weights_of(tree.nodes[holder].stateful, names):
            tree.notes[holder] = HOLDER_NOTE
            positions[weight].add(position)
    for weight, some in positions.items():
        tree.notes[weight] = " ".join([_POSITION_NOTE, *map(str, sorted(some))])


def require_same_positions(
    holder: Any, names: ParameterNames, saved_note: Callable[[int], str | None]
) -> None:
    """`saved_note` gives that of a weight's node, or None if no saved tensor fills it."""
    for position, name, weight in _weights_of(holder, names):
        note = saved_note(weight)
        if note is not None and str(position) not in note.split():
            raise CheckpointError(
                f"it keeps an optimizer's moments by position, and '{name}' is not where it was "
                "saved; build the model and the optimizer as they were built then. To change them "
                "later, put the optimizer itself in the state"
            )


def _lists_positions(tree: Tree, top: int) -> Iterator[bool]:
    for number in tree.subtree(top):
        node = tree.nodes[number]
        if node.key == "params" and isinstance(node.content, list) and node.content:
            groups = tree.nodes[node.parent].parent
            yield type(node.content[0]) is int and tree.nodes[groups].key == "param_groups"


def _weights_of(holder: Any, names: ParameterNames) -> Iterator[tuple[int, str, int]]:
    """For each parameter that the state has: its position, its name and its node."""
    for optimizer in optimizers_held_by(holder):
        groups = getattr(optimizer, "param_groups", ())
        for position, tensor in enumerate(one for group in groups for one in group["params"]):
            for place in names.places_of(tensor):
                if place.node != NONE:
                    yield position, place.name, place.node
