"""Tensors within a pickled value, as NumPy arrays for a program that has no torch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkeep import _core
from shardkeep._tree.raw_arrays import numpy_dtype


class _Storage(NamedTuple):
    """Takes the place of a torch storage."""

    memory: bytearray
    dtype: str


def storage_finder(item: bytes, places: dict[str, tuple[int, int]]) -> Callable[[Any], _Storage]:
    """An unpickler's `persistent_load` for a torch.save zip, given each storage's offset and size.

    torch identifies a storage as ("storage", class, key, ...), and without torch the allow list
    has turned that class into its name.
    """

    @functools.cache
    def find(key: str, class_name: str) -> _Storage:
        offset, size = places[key]
        return _Storage(bytearray(item[offset : offset + size]), _core.storage_dtype(class_name))

    return lambda identity: find(identity[2], identity[1])


def rebuild_v2(
    storage: _Storage, first: int, shape: Sequence[int], strides: Sequence[int], *rest: Any
) -> NDArray[Any]:
    """Takes the place of torch._utils._rebuild_tensor_v2, whose dtype is the storage's."""
    return rebuild_v3(storage, first, shape, strides, None, None, storage.dtype, *rest[2:])


def rebuild_v3(
    storage: _Storage, first: int, shape: Sequence[int], strides: Sequence[int], *rest: Any
) -> NDArray[Any]:
    """Takes the place of torch._utils._rebuild_tensor_v3.

    `rest` is requires_grad, the hooks, the dtype, and perhaps flags for a lazy conj() or neg().
    """
    dtype, flags = numpy_dtype(rest[2]), (rest[3] if len(rest) > 3 else None) or {}
    size = dtype.itemsize
    # NumPy checks that all elements lie within the memory.
    array: NDArray[Any] = np.ndarray(
        shape, dtype, storage.memory, first * size, [stride * size for stride in strides]
    )
    array = array.conj() if flags.get("conj") else array
    return -array if flags.get("neg") else array
