"""Guards what objects keep by position, where a load cannot rearrange it.

A Stateful object is *positional* if it has an optimizer's state_dict() somewhere within its own. In
DCP's calls, which keep stock's keys, an optimizer is positional too. A save notes on each weight
its position in that optimizer, and a load requires the same of the live one.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from shardkeep import _core
from shardkeep._errors import MismatchError
from shardkeep._optimizers.names import ParameterNames
from shardkeep._tree.held import optimizers_held_by
from shardkeep._tree.tree import NONE, Tree

_BY_POSITION_NOTE = "moments by position"
_POSITION_NOTE = "at position"


def note_positions(tree: Tree) -> None:
    """For a save: notes each positional object, and each weight's positions in such objects."""
    objects, positions = _find_positional(tree), defaultdict(set)
    if not objects:
        return
    names = ParameterNames(tree)
    for number, stateful in objects.items():
        for position, _, weight in _weights_of(stateful, names):
            tree.notes[number] = _BY_POSITION_NOTE
            positions[weight].add(position)
    for weight, some in positions.items():
        tree.notes[weight] = " ".join([_POSITION_NOTE, *map(str, sorted(some))])


def require_same_positions(
    session: _core.Session,
    checkpoint: _core.Checkpoint,
    tree: Tree,
    counterparts: Callable[[], list[int]],
) -> None:
    """For a load: raises MismatchError if a weight has moved within a positional object.

    `counterparts` gives the saved node for each node of the tree. This is not collective.
    """
    if not (objects := _find_positional(tree)):
        return
    names, saved = ParameterNames(tree), counterparts()
    for number, stateful in objects.items():
        node = None if saved[number] == NONE else checkpoint.node(saved[number])
        if node is None or node.note != _BY_POSITION_NOTE or node.is_left_out:
            continue
        # Where pipeline stages have moved, this rank would get the moments of its former stage.
        has_saved_object = checkpoint.is_saved_by_this_rank(session, saved[number])
        for position, name, weight in _weights_of(stateful, names):
            if saved[weight] == NONE:
                continue
            has_saved_weight = checkpoint.is_saved_by_this_rank(session, saved[weight])
            has_moved = has_saved_object and not has_saved_weight
            if has_moved or str(position) not in checkpoint.node(saved[weight]).note.split():
                raise MismatchError(
                    f"'{tree.name(number)}': it keeps an optimizer's moments by position, and "
                    f"'{name}' is not where it was saved; build the model and the optimizer as "
                    "they were built then",
                    key=tree.name(number),
                )


def guard_schedulers(tree: Tree) -> None:
    """For a load: makes each scheduler refuse learning rates that have changed places.

    The check runs as the scheduler is restored, and so covers one whose optimizer is not loaded.
    """
    kind = getattr(sys.modules.get("torch.optim.lr_scheduler"), "LRScheduler", ())
    for node in (tree.nodes[number] for number in tree.statefuls):
        if isinstance(node.stateful, kind):
            node.restore = functools.partial(_restore_scheduler, node.stateful)


def _restore_scheduler(scheduler: Any, state: Any) -> None:
    """Restores a scheduler, unless its optimizer has the saved rates in another order."""
    saved = [float(rate) for rate in state.get("base_lrs", ())]
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
    live = [float(group.get("initial_lr", 0)) for group in groups]
    if saved != live and sorted(saved) == sorted(live):
        raise MismatchError(
            f"it keeps the learning rates {saved} by position, but its optimizer's groups have "
            f"{live}; build the groups as they were built then"
        )
    scheduler.load_state_dict(state)


def _find_positional(tree: Tree) -> dict[int, Any]:
    """The positional objects in a tree, by node."""
    objects = {top: tree.nodes[top].stateful for top in tree.other_statefuls()} | tree.expanded
    return {top: one for top, one in objects.items() if _lists_positions(tree, top)}


def _lists_positions(tree: Tree, top: int) -> bool:
    """Whether a subtree has "param_groups" that list their "params" by position."""
    for number in tree.subtree(top):
        node = tree.nodes[number]
        if node.encoded_key == "params" and isinstance(node.content, list) and node.content:
            groups = tree.nodes[tree.nodes[node.parent].parent]
            if type(node.content[0]) is int and groups.encoded_key == "param_groups":
                return True
    return False


def _weights_of(stateful: Any, names: ParameterNames) -> Iterator[tuple[int, str, int]]:
    """The position, name and node of each of an object's parameters that the state has."""
    for optimizer in (stateful, *optimizers_held_by(stateful)):
        groups = getattr(optimizer, "param_groups", ())
        for position, tensor in enumerate(one for group in groups for one in group["params"]):
            for place in names.places_of(tensor):
                if place.node != NONE:
                    yield position, place.name, place.node
