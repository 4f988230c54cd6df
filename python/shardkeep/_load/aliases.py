"""Targets of a load that share memory, although different tensors were saved for them.

Two weights may be tied here and not when saved, or a moving average may start as a view of the
weights. Each such target is read into a new tensor, and copied from there. If the shared memory
then holds what every target should, the load is done. Otherwise each object is handed its new
tensor, as it would be after torch.load.
"""

import enum
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardkeep._adapters import Array
from shardkeep._adapters import numpy as numpy_adapter
from shardkeep._tree.result import Result, ResultNode
from shardkeep._xla import has_address


class _Owner(enum.IntEnum):
    """Whom a target belongs to. Targets are written in this order."""

    OBJECT = enum.auto()
    CALLER = enum.auto()
    MODULE = enum.auto()


class _Member(NamedTuple):
    """One target in a group that shares memory."""

    leaf: ResultNode
    target: Array
    # A new tensor like the target, and its array.
    copy: Any
    array: Array
    # Whether the target goes to an object's load_state_dict.
    is_handed: bool


class AliasedTargets:
    """The targets of one load that share memory, and the new tensors that stand in for them.

    Args:
        groups: For each run of shared memory, the nodes of the result that lie in it.
        targets: The caller's tensors, by node of the state.
        is_handed: Tells whether a node of the state goes to an object's load_state_dict.
    """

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
            # For other kinds of tensor, the core reads only the group's last, and warns.
            if not all(map(_can_copy, contents)):
                continue
            self._groups.append([])
            for leaf, content in zip(leaves, contents, strict=True):
                copy, array = _empty_like(content)
                self._groups[-1].append(
                    _Member(
                        leaf=leaf,
                        target=targets[leaf.target],
                        copy=copy,
                        array=array,
                        is_handed=is_handed(leaf.target),
                    )
                )

    def arrays(self) -> dict[int, Array]:
        """What to read into in place of the targets, by node of the state."""
        return {member.leaf.target: member.array for group in self._groups for member in group}

    def copy_to_targets(self, warn: Callable[[str], None]) -> None:
        """After the read: fills the shared memory, and gives leaves new tensors if need be."""
        for group in self._groups:
            # The last to write keeps the memory. Modules come last, as their load_state_dict will
            # overwrite it in any case. The caller's tensors come after those of other objects, as
            # no load_state_dict will put them right.
            for member in sorted(group, key=self._owner):
                for target, source in zip(
                    _shards(member.target), _shards(member.array), strict=True
                ):
                    _copy_into(target, source)
            overwritten = [member for member in group if not _has_saved_values(member)]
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
    """Whether _empty_like and _copy_into work on this kind of tensor."""
    if isinstance(content, np.ndarray):
        return True
    torch = sys.modules.get("torch")
    local = getattr(content, "_local_tensor", content)
    return (
        torch is not None
        and type(local) in (torch.Tensor, torch.nn.Parameter)
        and has_address(local)
        and not hasattr(local, "global_shape")
    )


def _empty_like(content: Any) -> tuple[Any, Array]:
    if isinstance(content, np.ndarray):
        array = np.empty(content.shape, content.dtype)
        return array, numpy_adapter.adapt(array, for_load=True)
    from shardkeep._adapters.torch import arrays as torch_adapter

    tensor = sys.modules["torch"].empty_like(content, requires_grad=False)
    return tensor, torch_adapter.adapt(tensor, for_load=True)


def _shards(array: Array) -> list[Any]:
    shards: list[Any] = getattr(array, "tensors", array.host)
    return shards


def _copy_into(target: Any, source: Any) -> None:
    if isinstance(target, np.ndarray):
        np.copyto(target, source)
    else:
        from shardkeep._adapters.torch.tensors import copy_into

        copy_into(target, source)


def _has_saved_values(member: _Member) -> bool:
    """Whether the target has, bit for bit, what was read for it."""
    pairs = zip(_shards(member.target), _shards(member.array), strict=True)
    return all(bool((_as_bytes(target) == _as_bytes(source)).all()) for target, source in pairs)


def _as_bytes(shard: Any) -> Any:
    if isinstance(shard, np.ndarray):
        return np.ascontiguousarray(shard).reshape(-1).view(np.uint8)
    from shardkeep._adapters.torch.tensors import as_bytes

    return as_bytes(shard)
