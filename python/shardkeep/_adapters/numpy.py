"""NumPy arrays, with the dtypes of ml_dtypes too."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep._adapters.base import Array, Dims, Place
from shardkeep._errors import CheckpointError
from shardkeep._tree.raw_arrays import dtype_name, numpy_dtype


class NumpyArray(Array):
    framework = "numpy"

    def __init__(self, dtype: str, shape: Dims, pieces: list[tuple[Dims, NDArray[Any]]]) -> None:
        super().__init__(dtype, shape, [(offsets, piece.shape) for offsets, piece in pieces])
        self.host = [piece for _, piece in pieces]

    @staticmethod
    def place_of(host_tensor: NDArray[Any]) -> Place:
        return host_tensor.ctypes.data, host_tensor.strides


def adapt_pieces(
    dtype: Any, shape: Dims, pieces: list[tuple[Dims, Any]], *, for_load: bool
) -> NumpyArray:
    name = dtype_name(np.dtype(dtype))
    if name is None:
        raise CheckpointError(f"a tensor cannot have the dtype {dtype}")
    if for_load and not all(piece.flags.writeable for _, piece in pieces):
        raise CheckpointError("it is read-only; load into a copy of it")
    return NumpyArray(name, shape, pieces)


def adapt(array: NDArray[Any], *, for_load: bool) -> NumpyArray:
    return adapt_pieces(array.dtype, array.shape, [((0,) * array.ndim, array)], for_load=for_load)


def allocate(dtype: str, shape: Dims) -> tuple[Any, Array]:
    array = np.empty(shape, numpy_dtype(dtype))
    return array, NumpyArray(dtype, shape, [([0] * len(shape), array)])


def bytes_array(data: bytes | bytearray) -> Array:
    return NumpyArray("uint8", (len(data),), [((0,), np.frombuffer(data, np.uint8))])
