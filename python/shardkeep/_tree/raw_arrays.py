"""Which NumPy arrays are tensors to shardkeep."""

import functools
from typing import Any

import numpy as np

from shardkeep import _core
from shardkeep._errors import CheckpointError


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str | None:
    """None for a dtype that is not plain little-endian numbers."""
    is_raw = dtype.isnative and dtype.fields is None
    return dtype.name if is_raw and _core.dtype_size(dtype.name) else None


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Unsigned integers stand in for a dtype that only torch has."""
    if not _core.dtype_size(name):
        raise CheckpointError(f"{name!r} is not a dtype of tensors")
    if hasattr(np, name) or name == "bool":
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name, f"u{_core.dtype_size(name)}"))


def is_raw_array(thing: Any) -> bool:
    """Other arrays (of objects, strings or dates, or with a mask) are saved as values."""
    return type(thing) in (np.ndarray, np.memmap) and dtype_name(thing.dtype) is not None
