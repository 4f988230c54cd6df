"""Layout maps: load or convert a checkpoint's tensors under other names and in other shapes.

A layout map is a function that `load`, `convert` and `average` take as `layout_map=`. It gets a
dict of the saved tensors by their dotted names, and changes that dict or returns a new one:

    def fuse(saved):
        parts = [saved.pop(f"model.attention.{x}.weight") for x in "qkv"]
        saved["model.attention.qkv.weight"] = maps.concatenate(parts)

The tensors hold no data. They only say which stored elements they consist of, so each rank goes on
to read just the parts that it needs. An optimizer's moments follow their weights.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from shardkeep import _core
from shardkeep._errors import UsageError

__all__ = ["LayoutMap", "Tensor", "assemble", "concatenate", "interleave", "keep", "stack", "zeros"]


class Tensor:
    """A saved tensor, or one made of saved tensors. It can be indexed, transposed and reshaped.

    An index may have whole numbers, slices with a positive step, `...` and None, as in NumPy.
    """

    def __init__(self, mapped: _core.MappedTensor) -> None:
        self._mapped = mapped

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._mapped.shape)

    @property
    def ndim(self) -> int:
        return len(self._mapped.shape)

    @property
    def dtype(self) -> str:
        """The dtype's name, such as "bfloat16". Empty for `zeros` and `keep`, which fit any."""
        return self._mapped.dtype

    @property
    def T(self) -> "Tensor":
        """The tensor with its axes in reverse order."""
        return self.permute(*reversed(range(self.ndim)))

    def permute(self, *order: int) -> "Tensor":
        """Axis i of the result is axis `order[i]` of this tensor."""
        return Tensor(self._mapped.permute(_numbers(order)))

    def transpose(self, axis: int, other: int) -> "Tensor":
        """The tensor with two axes swapped."""
        order = list(range(self.ndim))
        if not all(-self.ndim <= one < self.ndim for one in (axis, other)):
            raise self._misuse(f"has no axes {axis} and {other} to swap")
        order[axis], order[other] = order[other], order[axis]
        return self.permute(*order)

    def reshape(self, *shape: int | Sequence[int]) -> "Tensor":
        """The same elements in row-major order. One size may be -1."""
        return Tensor(self._mapped.reshape(_numbers(shape)))

    def split(self, sizes: int | Sequence[int], axis: int = 0) -> list["Tensor"]:
        """Cuts an axis into so many equal parts, or into parts of these sizes, which fill it."""
        if not -self.ndim <= axis < self.ndim:
            raise self._misuse(f"has no axis {axis}")
        length = self.shape[axis]
        parts = [length // max(sizes, 1)] * sizes if isinstance(sizes, int) else _numbers([sizes])
        if sum(parts) != length:
            fault = "a gap" if sum(parts) < length else "an overlap"
            raise self._misuse(f"cannot be cut into {parts} along axis {axis}: that leaves {fault}")
        starts = [sum(parts[:i]) for i in range(len(parts))]
        return [
            Tensor(self._mapped.slice(axis, start, size, 1))
            for start, size in zip(starts, parts, strict=True)
        ]

    def __getitem__(self, index: Any) -> "Tensor":
        items = list(index) if isinstance(index, tuple) else [index]
        if not any(item is ... for item in items):
            items.append(...)
        spare = self.ndim - sum(item is not None and item is not ... for item in items)
        if spare < 0 or sum(item is ... for item in items) > 1:
            raise self._misuse("has too few axes for this index")
        mapped, axis = self._mapped, 0
        shape: list[int] = []
        for item in items:
            if item is None:
                shape.append(1)
            elif item is ...:
                shape += self.shape[axis : axis + spare]
                axis += spare
            else:
                picked = self._pick(item, axis)
                mapped = mapped.slice(axis, max(picked.start, 0), len(picked), picked.step)
                shape += [len(picked)] if isinstance(item, slice) else []
                axis += 1
        return Tensor(mapped.reshape(shape))

    def __iter__(self) -> Any:
        return (self[row] for row in range(self.shape[0]))

    def __repr__(self) -> str:
        return f"<mapped tensor {self.dtype} {self.shape}>"

    def _pick(self, item: Any, axis: int) -> range:
        """The positions that a number or a slice picks along one axis."""
        positions = range(self.shape[axis])
        try:
            if isinstance(item, slice):
                return positions[item]
            return range(positions[item], positions[item] + 1)
        except (IndexError, TypeError, ValueError):
            raise self._misuse(f"has no index {item!r} on axis {axis}") from None

    def _misuse(self, fault: str) -> UsageError:
        key = self._mapped.label
        return UsageError(f"in the layout map, '{key}' of shape {self.shape} {fault}", key=key)


LayoutMap: TypeAlias = Callable[[dict[str, Tensor]], Mapping[str, Tensor] | None]


def concatenate(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors end to end along an axis that they have."""
    return Tensor(_core.MappedTensor.concatenate(_all_mapped(tensors), axis))


def stack(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    return Tensor(_core.MappedTensor.stack(_all_mapped(tensors), axis))


def interleave(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along an axis that they have, taking one row of each in turn."""
    return Tensor(_core.MappedTensor.interleave(_all_mapped(tensors), axis))


def assemble(shape: Sequence[int], pieces: Iterable[tuple[Sequence[int], Tensor]]) -> Tensor:
    """A tensor of this shape, with each piece at its offsets. A gap or an overlap is an error."""
    placed = [(_numbers([offsets]), _all_mapped([piece])[0]) for offsets, piece in pieces]
    return Tensor(_core.MappedTensor.assemble(_numbers([shape]), placed))


def zeros(*shape: int | Sequence[int]) -> Tensor:
    """Zeros, to join to saved tensors."""
    return Tensor(_core.MappedTensor.zeros(_numbers(shape)))


def keep(*shape: int | Sequence[int]) -> Tensor:
    """Elements to join to saved tensors, which a load leaves as they are in its target."""
    return Tensor(_core.MappedTensor.kept(_numbers(shape)))


def _numbers(given: Sequence[Any]) -> list[int]:
    """Whole numbers that were given one by one, or as one sequence."""
    is_packed = len(given) == 1 and isinstance(given[0], Iterable)
    return [operator.index(number) for number in (given[0] if is_packed else given)]


def _all_mapped(tensors: Iterable[Tensor]) -> list[_core.MappedTensor]:
    listed = list(tensors)
    if strangers := [one for one in listed if not isinstance(one, Tensor)]:
        raise UsageError(
            f"a layout map takes only the tensors that it is given, and those of shardkeep.maps, "
            f"not a {type(strangers[0]).__name__}"
        )
    return [tensor._mapped for tensor in listed]
