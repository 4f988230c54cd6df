"""Hands a user's layout map, as shardkeep.maps describes it, to the core."""

import difflib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from shardkeep import _core
from shardkeep._errors import MismatchError, UsageError
from shardkeep.maps import LayoutMap, Tensor

NamedTensors: TypeAlias = list[tuple[str, _core.MappedTensor]]


def core_layout_map(layout_map: LayoutMap | None) -> Callable[[Any], NamedTensors] | None:
    """The function as the core calls it. Raises UsageError if it is none."""
    if layout_map is None:
        return None
    if not callable(layout_map):
        raise UsageError(f"layout_map= must be a function, not a {type(layout_map).__name__}")

    def apply(tensors: NamedTensors) -> NamedTensors:
        saved = {name: Tensor(mapped) for name, mapped in tensors}
        try:
            returned = layout_map(saved)
        except KeyError as error:
            raise _unknown_key(str(error.args[0]), [name for name, _ in tensors]) from error
        return _checked(saved if returned is None else returned)

    return apply


def _unknown_key(key: str, names: list[str]) -> MismatchError:
    near = difflib.get_close_matches(key, names)
    hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
    cause = "it has already removed" if key in names else "the checkpoint lacks"
    return MismatchError(f"the layout map asks for '{key}', which {cause}{hint}", key=key)


def _checked(mapped: Any) -> NamedTensors:
    if not isinstance(mapped, Mapping):
        raise UsageError(f"a layout map must return a dict or None, not a {type(mapped).__name__}")
    for name, tensor in mapped.items():
        if not isinstance(name, str) or not name or not isinstance(tensor, Tensor):
            raise UsageError(
                f"a layout map must give each dotted name a shardkeep.maps.Tensor, but {name!r} "
                f"has a {type(tensor).__module__}.{type(tensor).__name__}",
                key=str(name),
            )
    return [(name, tensor._mapped) for name, tensor in mapped.items()]
