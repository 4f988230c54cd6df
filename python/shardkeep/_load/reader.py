"""The public `open`, which reads single entries of a checkpoint, or slices of them."""

import difflib
import functools
import operator
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardkeep import _core
from shardkeep._adapters.numpy import NumpyArray
from shardkeep._errors import MismatchError, naming
from shardkeep._load.options import Preference, StepChoice, core_preference, core_step
from shardkeep._load.read import read_arrays, read_items
from shardkeep._runtime.collective import Access, Call, collective
from shardkeep._runtime.paths import Location, PathLike
from shardkeep._storage import StorageOptions
from shardkeep._tree.decoder import Allow, Decoder
from shardkeep._tree.raw_arrays import numpy_dtype


class _UnknownKeyError(MismatchError, KeyError):
    """A key that the checkpoint lacks. Mapping's own methods need it to be a KeyError."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes


def open(
    path: PathLike,
    *,
    step: StepChoice = None,
    timeout: float = _core.DEFAULT_TIMEOUT,
    memory: int = _core.DEFAULT_MEMORY,
    allow: Allow = (),
    prefer: Preference = None,
    storage_options: StorageOptions = None,
) -> "Reader":
    """Opens a checkpoint on this rank alone, as a mapping from dotted names.

    A tensor has `shape` and `dtype`, and indexing it reads just that part into a NumPy array. Any
    other entry is returned as its value. The options are those of `load`, and apply to each read.
    """
    with collective(
        "open", path, "self", timeout, memory, storage_options, access=Access.LOOKS
    ) as call:
        checkpoint = _core.Checkpoint(
            call.session, call.store, prefer=core_preference(prefer), step=core_step(step)
        )
        return Reader(checkpoint, call.location, Decoder(allow), timeout, memory)


class Reader(Mapping[str, Any]):
    """An open checkpoint, as a mapping from dotted names to tensors and values.

    Each read is a call of its own on this rank alone. Threads may share a reader, and take turns.
    A reader keeps no file open, so a `with` block is optional.
    """

    def __init__(
        self,
        checkpoint: _core.Checkpoint,
        location: Location,
        decoder: Decoder,
        timeout: float,
        memory: int,
    ) -> None:
        self._checkpoint = checkpoint
        self._leaves = {name: (kind, array) for name, kind, array in checkpoint.leaves_by_name()}
        self._decoder = decoder
        self._arguments = (location, "self", timeout, memory)
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[str]:
        return iter(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)

    def __contains__(self, key: object) -> bool:
        return key in self._leaves

    def __getitem__(self, key: str) -> Any:
        if key not in self._leaves:
            near = difflib.get_close_matches(str(key), self._leaves)
            hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else "; see keys()"
            raise _UnknownKeyError(
                f"the checkpoint has no key {key!r}{hint}",
                key=str(key),
                path=os.fsdecode(self._checkpoint.path),
            )
        kind, array = self._leaves[key]
        if kind is _core.Kind.TENSOR:
            return StoredTensor(
                functools.partial(self._read_tensor, array), *self._checkpoint.describe(array)
            )
        with self._reading() as call:
            items: list[bytes] = []
            read_items(call, self._checkpoint, [(array, 0, items.append)])
            with naming(lambda: key):
                return self._decoder.decode(items[0])

    def __enter__(self) -> "Reader":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        pass

    def __repr__(self) -> str:
        return f"<shardkeep checkpoint with {len(self)} keys>"

    @contextmanager
    def _reading(self) -> Iterator[Call]:
        """The call for one read. The checkpoint keeps using the store that it was opened with."""
        with self._lock, collective("read", *self._arguments, access=Access.LOOKS) as call:
            yield call

    def _read_tensor(self, source: int, array: NumpyArray) -> None:
        with self._reading() as call:
            read_arrays(call, self._checkpoint, [(source, array)])
            self._checkpoint.finish_checks(call.session, call.memory)


class StoredTensor:
    """A tensor of an open checkpoint. Indexing it reads just that part into a NumPy array."""

    def __init__(self, read: Callable[[NumpyArray], None], dtype: str, shape: list[int]) -> None:
        self.shape = tuple(shape)
        self.dtype = numpy_dtype(dtype)
        self._read = read
        self._stored_dtype = dtype

    def __getitem__(self, index: Any) -> Any:
        offsets, sizes, rest = _bounding_box(index, self.shape)
        part = np.empty(sizes, self.dtype)
        self._read(NumpyArray(self._stored_dtype, self.shape, [(offsets, part)]))
        return part[rest]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"<stored tensor {self._stored_dtype} {self.shape}>"


def _bounding_box(index: Any, shape: tuple[int, ...]) -> tuple[list[int], list[int], Any]:
    """The offsets and sizes of the box that `index` picks from, and the index within that box.

    For an index with arrays or booleans, the box is the whole tensor.
    """
    offsets, sizes = [0] * len(shape), list(shape)
    items = list(index) if isinstance(index, tuple) else [index]
    on_axes = [item for item in items if item is not None and item is not ...]
    if any(
        isinstance(item, bool) or not isinstance(item, (slice, int, np.integer)) for item in on_axes
    ):
        return offsets, sizes, index
    np.broadcast_to(0, shape)[index]  # raises NumPy's own error for a bad index
    axis = 0
    for position, item in enumerate(items):
        if item is ...:
            axis += len(shape) - len(on_axes)
        elif isinstance(item, slice):
            picked = range(shape[axis])[item]
            offsets[axis] = min(picked[0], picked[-1]) if picked else 0
            sizes[axis] = abs(picked[-1] - picked[0]) + 1 if picked else 0
            items[position] = slice(None, None, item.step)
            axis += 1
        elif item is not None:
            offsets[axis], sizes[axis] = operator.index(item) % shape[axis], 1
            items[position] = 0
            axis += 1
    return offsets, sizes, tuple(items)
