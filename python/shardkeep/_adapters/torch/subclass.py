"""Saves and loads shards that are tensor subclasses, such as 8-bit optimizer state.

Only the class knows what its inner tensors mean, so each shard is stored as one pickle: an opaque
piece. A load unpickles a piece, cuts it with the class's own operations, and copies what is inside.
"""

import io
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardkeep._adapters.base import Array, Box, HostMemory, relative
from shardkeep._adapters.torch.tensors import as_bytes, copy_into, is_subclass, narrow
from shardkeep._errors import MismatchError, UnsupportedError, UsageError, explain

# Each is the target of a copy, and its source.
_Copies = list[tuple[torch.Tensor, torch.Tensor]]

# The classes that have passed `_require_round_trip`.
_proven_classes: weakref.WeakSet[type] = weakref.WeakSet()


class _ByteCounter(io.RawIOBase):
    """A file that keeps only the number of bytes written to it."""

    size = 0

    def write(self, data: Any) -> int:
        self.size += len(data)
        return len(data)


class PickledArray(Array):
    """An array of subclass shards, as a save takes it. `tensors` has one for each box of `array`.

    Each shard is pickled twice: the plan needs its size, and to keep all pickles until they are
    written could exceed the memory budget.
    """

    framework = "torch"

    def __init__(self, array: Array, tensors: list[torch.Tensor]) -> None:
        held = [n for n, (_, sizes) in enumerate(array.boxes) if 0 not in sizes]
        super().__init__(array.dtype, array.shape, [array.boxes[n] for n in held])
        self._tensors = [tensors[n] for n in held]
        self.is_subclass = True
        self.opaque_bytes = [_pickle(tensor, _ByteCounter()).size for tensor in self._tensors]
        self.staged_bytes = max(sum(self.opaque_bytes), 1)
        for tensor in self._tensors:
            if type(tensor) not in _proven_classes:
                _require_round_trip(tensor)
                _proven_classes.add(type(tensor))

    @staticmethod
    def memory_of(host_tensor: Any) -> HostMemory:
        return host_tensor.ctypes.data, ()

    @classmethod
    def copy_to_host(cls, arrays: list["PickledArray"]) -> None:
        for array in arrays:
            items = [_pickle(tensor, io.BytesIO()).getbuffer() for tensor in array._tensors]
            if list(map(len, items)) != array.opaque_bytes:
                kind = type(array._tensors[0]).__name__
                raise UsageError(f"a {kind} changed during the save; do not train meanwhile")
            array.host = [np.frombuffer(item, np.uint8) for item in items]


def _pickle(tensor: torch.Tensor, out: Any) -> Any:
    """Writes the tensor to `out` with torch.save, and returns `out`."""
    try:
        # A host copy is pickled, or replicas would differ by the number of their device.
        torch.save(tensor if tensor.is_cpu else tensor.detach().cpu(), out)
    except Exception as error:
        raise UnsupportedError(
            f"a {type(tensor).__name__} cannot be saved ({explain(error)}); pass its inner tensors"
        ) from error
    return out


def _require_round_trip(tensor: torch.Tensor) -> None:
    """Raises unless unpickling restores all the data, as a class may leave out what it needs."""
    item = _pickle(tensor, io.BytesIO())
    item.seek(0)
    try:
        inner, copies = _innermost(tensor), _innermost(torch.load(item, weights_only=False))
        is_whole = any(_contents(tensor)) or bool(tensor.data_ptr())
        for one, copy in zip(inner, copies, strict=True):
            is_whole &= is_subclass(one) or torch.equal(_bits(one), _bits(copy))
        reason = "data is left out"
    except Exception as error:
        is_whole, reason = False, explain(error)
    if not is_whole:
        raise UnsupportedError(
            f"a {type(tensor).__name__} does not come back whole from torch.save ({reason}); pass "
            "its inner tensors"
        )


def classes_in(tensor: torch.Tensor) -> set[type]:
    """The tensor subclasses that a tensor is made of, at any depth."""
    if not is_subclass(tensor):
        return set()
    return {type(tensor)}.union(*map(classes_in, _contents(tensor)[0].values()))


class Receiver:
    """Fills an array from the stored pieces that are subclasses.

    `convert` is called with the stored and the wanted class wherever they differ, and raises if
    that is not allowed. Each method takes an unpickled piece, the position of the shard to fill,
    the piece's box, and the box that the two have in common.
    """

    def __init__(self, array: Array, convert: Callable[[str, str], None]) -> None:
        self._array = array
        self._convert = convert
        # The values for the inner tensors that are not cut, such as a scale. All the pieces that
        # fill one shard must agree on them.
        self._common: dict[tuple[int, ...], torch.Tensor] = {}

    def check(self, piece: Any, shard: int, piece_box: Box, box: Box) -> None:
        """Raises what `fill` would, as far as that can be known without changing anything."""
        copies = self._copies(piece, shard, piece_box, box)
        whole = self._array.part(shard, self._array.boxes[shard])
        if not is_subclass(whole) or list(box[1]) == list(whole.shape):
            return
        uncut = {_identity(tensor) for tensor in _innermost(whole)}
        for target, source in copies:
            if is_subclass(target) or _identity(target) not in uncut:
                continue
            bits = _bits(source)
            if not torch.equal(self._common.setdefault(_identity(target), bits), bits):
                raise _uncuttable(whole, "each stored shard has its own scale, or the like")

    def fill(self, piece: Any, shard: int, piece_box: Box, box: Box) -> None:
        """Copies what the piece has within `box` into the shard."""
        for target, source in self._copies(piece, shard, piece_box, box):
            copy_into(target, source)

    def _copies(self, piece: Any, shard: int, piece_box: Box, box: Box) -> _Copies:
        """The copies that `fill` has to make. They are of inner tensors wherever that is exact."""
        require_tensor(piece, piece_box)
        whole = self._array.part(shard, self._array.boxes[shard])
        if is_subclass(piece) and not is_subclass(whole):
            self._convert(type(piece).__name__, "plain tensor")
            plain = torch.zeros(piece.shape, dtype=piece.dtype, device="cpu")
            copy_into(plain, piece)
            piece = plain
        try:
            target = self._array.part(shard, box)
            with torch.no_grad():
                source = narrow(piece, relative(box[0], piece_box[0]), box[1])
        except Exception as error:
            raise _uncuttable(whole, explain(error)) from error
        if not is_subclass(target):
            return [(target, source)]
        originals = _originals_of_copies(whole, target)
        if (copies := _inner_copies(target, source)) is not None:
            return [(originals.get(id(inner), inner), values) for inner, values in copies]
        wanted = type(target).__name__ + " with other attributes" * (type(target) is type(source))
        self._convert(type(source).__name__, wanted)
        return [(target, source)]


def require_tensor(piece: Any, box: Box) -> None:
    """Raises unless an unpickled piece is a tensor with as many axes as its box."""
    if not isinstance(piece, torch.Tensor) or len(piece.shape) != len(box[1]):
        raise UnsupportedError(f"a {type(piece).__name__} is stored in place of one of its shards")


def _uncuttable(tensor: torch.Tensor, reason: str) -> MismatchError:
    return MismatchError(
        f"a {type(tensor).__name__} cannot be cut to this layout ({reason}); load it on the layout "
        "that saved it, or into a plain tensor"
    )


def _contents(tensor: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """A subclass's inner tensors by name, and its other attributes."""
    if hasattr(tensor, "__tensor_flatten__"):
        names, attributes = tensor.__tensor_flatten__()
        return {name: getattr(tensor, name) for name in names}, attributes
    slots = [name for kind in type(tensor).__mro__ for name in vars(kind).get("__slots__", ())]
    fields = {name: getattr(tensor, name, None) for name in (*slots, *vars(tensor))}
    fields.pop("_is_param", None)
    inner = {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}
    return inner, {name: value for name, value in fields.items() if name not in inner}


def _innermost(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors within this one, at any depth, that have none within themselves."""
    inner = _contents(tensor)[0] if is_subclass(tensor) else {}
    return [leaf for one in inner.values() for leaf in _innermost(one)] or [tensor]


def _inner_copies(target: torch.Tensor, source: torch.Tensor) -> _Copies | None:
    """The copies of inner tensors that make `target` equal `source`, or None if they are unalike.

    These copies are exact, whereas a class's own copy_() may round, or leave parts out.
    """
    if target.shape != source.shape:
        return None
    if not is_subclass(target) and not is_subclass(source):
        return [(target, source)] if target.dtype == source.dtype else None
    if type(target) is not type(source):
        return None
    (targets, wanted), (sources, stored) = _contents(target), _contents(source)
    if targets.keys() != sources.keys() or not _are_equal(wanted, stored):
        return None
    has_own_memory = target.data_ptr() or not targets
    copies = [(target, source)] if has_own_memory else []
    for name, inner in targets.items():
        if (more := _inner_copies(inner, sources[name])) is None:
            return None
        copies += more
    return copies


class _DevicelessPickler(pickle.Pickler):
    """A pickler that writes all devices alike."""

    def persistent_id(self, thing: Any) -> str | None:
        return "device" if isinstance(thing, torch.device) else None


def _pickle_without_devices(thing: Any) -> bytes:
    pickler = _DevicelessPickler(out := io.BytesIO())
    pickler.fast = True  # equal things give equal bytes, whatever objects they share
    pickler.dump(thing)
    return out.getvalue()


def _are_equal(first: Any, second: Any) -> bool:
    """Compares attributes, also those without __eq__. Devices are ignored, as the CPU is stored."""
    try:
        return _pickle_without_devices(first) == _pickle_without_devices(second) or bool(
            first == second
        )
    except Exception:
        return False


def _originals_of_copies(whole: torch.Tensor, part: torch.Tensor) -> dict[int, torch.Tensor]:
    """The inner tensors of `whole` that its slice `part` has copies of, by the id of the copy.

    A slice may copy what is not cut, such as a code book. A load must fill the original.
    """
    originals = {}
    for original, inner in zip(_innermost(whole), _innermost(part), strict=True):
        if original.untyped_storage()._cdata == inner.untyped_storage()._cdata:
            continue
        if original.shape != inner.shape:
            raise _uncuttable(whole, "its slices are copies")
        originals[id(inner)] = original
    return originals


def _identity(tensor: torch.Tensor) -> tuple[int, ...]:
    """Equal for two views of the same elements."""
    return tensor.data_ptr(), *tensor.shape


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return as_bytes(tensor.detach().cpu()).clone()
