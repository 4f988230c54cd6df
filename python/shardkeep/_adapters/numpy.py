"""The adapter for NumPy arrays, including those with the dtypes of ml_dtypes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep._adapters.base import Array, Dims, HostMemory, Shards
from shardkeep._errors import UnsupportedError, UsageError
from shardkeep._tree.raw_arrays import dtype_name, numpy_dtype


class NumpyArray(Array):
    """Shards that are NumPy arrays, which the core reads and writes in place."""

    framework = "numpy"

    def __init__(self, dtype: str, shape: Dims, shards: Shards) -> None:
        super().__init__(dtype, shape, [(offsets, shard.shape) for offsets, shard in shards])
        self.host = [shard for _, shard in shards]

    @staticmethod
    def memory_of(host_tensor: NDArray[Any]) -> HostMemory:
        return host_tensor.ctypes.data, host_tensor.strides


def stored_dtype(dtype: Any) -> str:
    """The manifest's name for a NumPy dtype. Raises for anything that has none."""
    name = dtype_name(dtype) if isinstance(dtype, np.dtype) else None
    if name is None:
        raise UnsupportedError(f"a tensor cannot have the dtype {dtype}")
    return name


def adapt_shards(dtype: Any, shape: Dims, shards: Shards, *, for_load: bool) -> NumpyArray:
    name = stored_dtype(np.dtype(dtype))
    if for_load and not all(shard.flags.writeable for _, shard in shards):
        raise UsageError("it is read-only; load into a copy of it")
    return NumpyArray(name, shape, shards)


def adapt(array: NDArray[Any], *, for_load: bool) -> NumpyArray:
    return adapt_shards(array.dtype, array.shape, [((0,) * array.ndim, array)], for_load=for_load)


def allocate(dtype: str, shape: Dims) -> tuple[Any, Array]:
    """A new NumPy array for a load to fill, and its Array."""
    array = np.empty(shape, numpy_dtype(dtype))
    return array, NumpyArray(dtype, shape, [([0] * len(shape), array)])


def bytes_array(data: bytes | bytearray) -> Array:
    """A pickled value's bytes as an array, which is how the core takes them."""
    return NumpyArray("uint8", (len(data),), [((0,), np.frombuffer(data, np.uint8))])
