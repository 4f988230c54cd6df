"""Which boxes of a JAX array this process holds, and as what elements they are stored."""

import functools
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

from shardkeep._adapters.base import Box
from shardkeep._errors import CheckpointError
from shardkeep._tree.raw_arrays import dtype_name


class Layout(NamedTuple):
    # Each box once, however many devices hold it.
    boxes: list[Box]
    # Each of this process's devices, with its box.
    by_device: dict[Any, Box]
    is_on_cpu: bool


@functools.lru_cache(maxsize=4096)
def layout_of(sharding: Any, shape: tuple[int, ...]) -> Layout:
    if getattr(getattr(sharding, "spec", None), "unreduced", None):
        raise CheckpointError("it is an unreduced sum; reshard it to a reduced spec first")
    try:
        sharding.shard_shape(shape)
        indices = sharding.addressable_devices_indices_map(shape)
    except (ValueError, IndexError, AssertionError) as error:
        raise CheckpointError(
            f"its sharding does not fit its shape {shape}; choose another ({error})"
        ) from None
    by_device = {device: box_of(index, shape) for device, index in indices.items()}
    is_on_cpu = all(device.platform == "cpu" for device in indices)
    return Layout(list(dict.fromkeys(by_device.values())), by_device, is_on_cpu)


def box_of(index: Any, shape: tuple[int, ...]) -> Box:
    spans = [range(size)[part] for part, size in zip(index, shape, strict=True)]
    return tuple(span.start for span in spans), tuple(map(len, spans))


def is_in_host_memory(layout: Layout, dtype: np.dtype[Any]) -> bool:
    """Whether NumPy and JAX can share its shards, with no copy."""
    return layout.is_on_cpu and not is_packed(dtype)


@functools.cache
def is_packed(dtype: np.dtype[Any]) -> bool:
    """Whether a device has several of its elements in a byte."""
    if dtype.kind != "V" or dtype.itemsize > 1:
        return False
    info = ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo
    return bool(info(dtype).bits < 8)


def stored_dtype(dtype: Any) -> str:
    name = dtype_name(dtype) if isinstance(dtype, np.dtype) else None
    if name is None:
        raise CheckpointError(f"a tensor cannot have the dtype {dtype}")
    return name


@functools.cache
def is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


@functools.cache
def key_algorithm(dtype: Any) -> tuple[str, tuple[int, ...]]:
    """Its name, and the shape of one key's data."""
    names = []

    def look_at(key: Any) -> Any:
        names.append(str(jax.random.key_impl(key)))
        return jax.random.key_data(key)

    shape = jax.eval_shape(look_at, jax.ShapeDtypeStruct((), dtype)).shape
    return names[0], shape
