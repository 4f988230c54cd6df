"""Guards the moments of parameters that are outside the state, as when it lacks their model.

The state has no names for those parameters, so their moments are saved by position. But the running
program has the model. A save notes what the model calls the parameter at each position, and a load
requires that those names have not moved.
"""

import functools
import json
from typing import Any

from shardkeep._errors import MismatchError
from shardkeep._optimizers.names import modules_that_have
from shardkeep._tree.held import optimizers_held_by

_NAMES_NOTE = "positions of "


def find_names(optimizer: Any, by_position: dict[int, Any]) -> dict[int, str]:
    """For a save: what the program's model calls these parameters, if one module has them all."""
    if not by_position:
        return {}
    holder = next(iter(optimizers_held_by(optimizer)), optimizer)
    ids = {position: id(tensor) for position, tensor in by_position.items()}
    if _found().get(holder, (None,))[0] != ids:
        outermost = max(modules_that_have(list(by_position.values())), key=len, default={})
        names = {id(tensor): name for name, tensor in outermost.items()}
        _found()[holder] = ids, {position: names[ids[position]] for position in ids if names}
    return dict(_found()[holder][1])


def to_note(names_by_saved_key: dict[Any, str]) -> str:
    return _NAMES_NOTE + json.dumps(names_by_saved_key) if names_by_saved_key else ""


def require_unmoved(note: str, by_saved_key: dict[str, Any]) -> None:
    """For a load: raises MismatchError if a parameter is about to get the moments of another.

    `by_saved_key` has the live parameters, each under the key of the moments that it would get. A
    saved name that the model no longer has shows nothing, as a layer may have been renamed.
    """
    if not note.startswith(_NAMES_NOTE):
        return
    names = json.loads(note.removeprefix(_NAMES_NOTE))
    expected = {names[key]: tensor for key, tensor in by_saved_key.items() if key in names}
    candidates = list(modules_that_have(list(expected.values()))) if expected else []
    most = max((len(expected.keys() & module.keys()) for module in candidates), default=0)
    moved = [
        [name for name, tensor in expected.items() if module.get(name, tensor) is not tensor]
        for module in candidates
        if len(expected.keys() & module.keys()) == most
    ]
    if moved and all(moved):
        raise MismatchError(
            f"it was saved without its model, and so by position, and '{moved[0][0]}' is not where "
            "it was saved; build the model and the optimizer as they were built then, load, and "
            "save both in one state"
        )


@functools.cache
def _found() -> Any:
    """By optimizer: the ids of its parameters, and their names. So only its first save searches."""
    from torch.utils.weak import WeakIdKeyDictionary

    return WeakIdKeyDictionary()
