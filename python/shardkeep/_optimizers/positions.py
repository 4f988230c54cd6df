"""Guards what objects keep by position, where a load cannot rearrange it.

A "holder" is a Stateful object that has an optimizer's state_dict() somewhere within its own. In
DCP's calls, which keep stock's keys, an optimizer is one too. A save notes on each weight its
position in that optimizer, and a load requires the same of the live one.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from shardkeep import _core
from shardkeep._errors import CheckpointError, naming
from shardkeep._optimizers.names import ParameterNames
from shardkeep._tree.held import optimizers_held_by
from shardkeep._tree.tree import NONE, Tree

_HOLDER_NOTE = "moments by position"
_POSITION_NOTE = "at position"


def note_positions(tree: Tree) -> None:
    """For a save."""
    holders, positions = _find_holders(tree), defaultdict(set)
    if not holders:
        return
    names = ParameterNames(tree)
    for number, holder in holders.items():
        for position, _, weight in _weights_of(holder, names):
            tree.notes[number] = _HOLDER_NOTE
            positions[weight].add(position)
    for weight, some in positions.items():
        tree.notes[weight] = " ".join([_POSITION_NOTE, *map(str, sorted(some))])


def require_same_positions(
    session: _core.Session,
    checkpoint: _core.Checkpoint,
    tree: Tree,
    counterparts: Callable[[], list[int]],
) -> None:
    """For a load. `counterparts` gives the saved node for each node of the tree."""
    if not (holders := _find_holders(tree)):
        return
    names, saved = ParameterNames(tree), counterparts()
    for number, holder in holders.items():
        if saved[number] == NONE or checkpoint.node(saved[number])[3:] != (_HOLDER_NOTE, False):
            continue
        # Where pipeline stages have moved, this rank would get the moments of its former stage.
        is_own = checkpoint.is_own(session, saved[number])
        for position, name, weight in _weights_of(holder, names):
            if saved[weight] == NONE:
                continue
            has_moved = is_own and not checkpoint.is_own(session, saved[weight])
            if has_moved or str(position) not in checkpoint.node(saved[weight])[3].split():
                with naming(functools.partial(tree.name, number)):
                    raise CheckpointError(
                        f"it keeps an optimizer's moments by position, and '{name}' is not where "
                        "it was saved; build the model and the optimizer as they were built then"
                    )


def guard_schedulers(tree: Tree) -> None:
    """For a load. It also covers a scheduler that is loaded without its optimizer."""
    kind = getattr(sys.modules.get("torch.optim.lr_scheduler"), "LRScheduler", ())
    for node in (tree.nodes[number] for number in tree.statefuls):
        if isinstance(node.stateful, kind):
            node.restore = functools.partial(_restore_scheduler, node.stateful)


def _restore_scheduler(scheduler: Any, state: Any) -> None:
    saved = [float(rate) for rate in state.get("base_lrs", ())]
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
    live = [float(group.get("initial_lr", 0)) for group in groups]
    if saved != live and sorted(saved) == sorted(live):
        raise CheckpointError(
            f"it keeps the learning rates {saved} by position, but its optimizer's groups have "
            f"{live}; build the groups as they were built then"
        )
    scheduler.load_state_dict(state)


def _find_holders(tree: Tree) -> dict[int, Any]:
    """By node."""
    others = set(tree.statefuls) - set(tree.modules) - tree.optimizers.keys()
    objects = {number: tree.nodes[number].stateful for number in sorted(others)} | tree.expanded
    return {top: one for top, one in objects.items() if any(_lists_positions(tree, top))}


def _lists_positions(tree: Tree, top: int) -> Iterator[bool]:
    for number in tree.subtree(top):
        node = tree.nodes[number]
        if node.encoded_key == "params" and isinstance(node.content, list) and node.content:
            groups = tree.nodes[tree.nodes[node.parent].parent]
            yield type(node.content[0]) is int and groups.encoded_key == "param_groups"


def _weights_of(holder: Any, names: ParameterNames) -> Iterator[tuple[int, str, int]]:
    """For each parameter that the state has: its position, its name and its node."""
    for optimizer in (holder, *optimizers_held_by(holder)):
        groups = getattr(optimizer, "param_groups", ())
        for position, tensor in enumerate(one for group in groups for one in group["params"]):
            for place in names.places_of(tensor):
                if place.node != NONE:
                    yield position, place.name, place.node
