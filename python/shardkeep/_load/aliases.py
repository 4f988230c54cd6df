"""Targets of a load that share memory, although different tensors were saved for them.

They may be tied here and not when saved, or an average may start as a view of the weights. Each is
read into a tensor of its own, and copied from there. If the shared memory then holds what every one
of them should, that is all. Otherwise each object is handed its own, as torch.load would hand it.
"""

import enum
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardkeep._adapters import Array
from shardkeep._adapters import numpy as numpy_adapter
from shardkeep._tree.result import Result, ResultNode


class _Owner(enum.IntEnum):
    """Whose a target is, in the order in which they are written."""

    OBJECT = enum.auto()
    CALLER = enum.auto()
    MODULE = enum.auto()


class _Member(NamedTuple):
    leaf: ResultNode
    target: Array
    # A new tensor like the target, and its array.
    copy: Any
    array: Array
    # Whether an object's load_state_dict gets it.
    is_handed: bool


class AliasedTargets:
    """`groups` are nodes of the result. `is_handed` tells that of a node of the state."""

    def __init__(
        self,
        groups: Sequence[list[int]],
        result: Result,
        targets: dict[int, Array],
        is_handed: Callable[[int], bool],
    ) -> None:
        self._result = result
        self._groups: list[list[_Member]] = []
        for leaves in ([result.nodes[number] for number in group] for group in groups):
            contents = [result.tree.nodes[leaf.target].content for leaf in leaves]
            # Of any other kind of tensor the core reads the last, and warns.
            if all(map(_can_copy, contents)):
                self._groups.append(
                    [
                        _Member(
                            leaf,
                            targets[leaf.target],
                            *_empty_like(content),
                            is_handed(leaf.target),
                        )
                        for leaf, content in zip(leaves, contents, strict=True)
                    ]
                )

    def arrays(self) -> dict[int, Array]:
        """What to read into in place of the targets, by node of the state."""
        return {member.leaf.target: member.array for group in self._groups for member in group}

    def settle(self, warn: Callable[[str], None]) -> None:
        """After the read: fills the shared memory, and replaces the leaves that need their own."""
        for group in self._groups:
            # The last to write keeps the memory. A module will take it in any case, and no
            # load_state_dict will put the caller's own tensors right.
            for member in sorted(group, key=self._owner):
                for target, source in zip(
                    _pieces(member.target), _pieces(member.array), strict=True
                ):
                    _copy_into(target, source)
            overwritten = [member for member in group if not _holds_its_own(member)]
            is_callers_lost = any(not member.is_handed for member in overwritten)
            for member in group if overwritten else ():
                if member.is_handed or is_callers_lost:
                    member.leaf.content, member.leaf.in_place = member.copy, False
            last = max(map(self._owner, group))
            lost = [member for member in overwritten if self._owner(member) == last]
            if lost and last != _Owner.OBJECT:
                names = ", ".join(f"'{self._result.name(member.leaf)}'" for member in lost)
                warn(
                    f"the tensor given for {names} is tied to another here but was not when saved, "
                    "and takes the other's values"
                    + "; the state now holds a new tensor with its own"
                    * (last == _Owner.CALLER)
                )

    def _owner(self, member: _Member) -> _Owner:
        nodes = self._result.tree.nodes
        if not member.is_handed:
            return _Owner.CALLER
        parent = nodes[nodes[member.leaf.target].parent]
        return _Owner.MODULE if hasattr(parent.content, "_metadata") else _Owner.OBJECT


def _can_copy(content: Any) -> bool:
    if isinstance(content, np.ndarray):
        return True
    torch = sys.modules.get("torch")
    local = getattr(content, "_local_tensor", content)
    return (
        torch is not None
        and type(local) in (torch.Tensor, torch.nn.Parameter)
        and not local.is_xla
        and not hasattr(local, "global_shape")
    )


def _empty_like(content: Any) -> tuple[Any, Array]:
    if isinstance(content, np.ndarray):
        array = np.empty(content.shape, content.dtype)
        return array, numpy_adapter.adapt(array, for_load=True)
    from shardkeep._adapters.torch import arrays as torch_adapter

    tensor = sys.modules["torch"].empty_like(content, requires_grad=False)
    return tensor, torch_adapter.adapt(tensor, for_load=True)


def _pieces(array: Array) -> list[Any]:
    pieces: list[Any] = getattr(array, "tensors", array.host)
    return pieces


def _copy_into(target: Any, source: Any) -> None:
    if isinstance(target, np.ndarray):
        np.copyto(target, source)
    else:
        from shardkeep._adapters.torch.arrays import copy_into

        copy_into(target, source)


def _holds_its_own(member: _Member) -> bool:
    pairs = zip(_pieces(member.target), _pieces(member.array), strict=True)
    return all(bool((_as_bytes(target) == _as_bytes(source)).all()) for target, source in pairs)


def _as_bytes(piece: Any) -> Any:
    if isinstance(piece, np.ndarray):
        return np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
    from shardkeep._adapters.torch.arrays import as_bytes

    return as_bytes(piece)
