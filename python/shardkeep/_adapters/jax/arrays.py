"""JAX arrays. A save reads their shards. A load makes new arrays, as none can be changed."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from shardkeep import _core
from shardkeep._adapters.base import Array, Box, Dims, Mover, key_type
from shardkeep._adapters.block_sums import BlockSums
from shardkeep._adapters.jax import block_sums as jax_sums
from shardkeep._adapters.jax import layout as jax_layout
from shardkeep._adapters.jax import private as jax_private
from shardkeep._adapters.numpy import NumpyArray
from shardkeep._adapters.snapshot import SnapshotMemory
from shardkeep._errors import CheckpointError


@contextmanager
def _own_context() -> Iterator[None]:
    """The caller's mesh would claim what is done to one shard, and its guard forbid the copies."""
    with jax.set_mesh(None), jax.transfer_guard("allow"):
        yield


def adapt(leaf: Any, *, for_load: bool) -> Array:
    if isinstance(leaf, jax.core.Tracer):
        raise CheckpointError(
            "it is a traced value, which has no data; make the call outside jit, grad and vmap"
        )
    if for_load:
        return _Target(leaf)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise CheckpointError("it is a ShapeDtypeStruct, which has no data; save the real array")
    if leaf.is_deleted():
        raise CheckpointError(
            "it has been deleted, most likely by being donated; save what the step returned"
        )
    return _Source(leaf)


_key_data = _own_context()(jax.random.key_data)


class _JaxArray(Array):
    framework = "jax"
    place_of = staticmethod(NumpyArray.place_of)

    def __init__(
        self, leaf: Any, dtype: np.dtype[Any], shape: Dims, layout: jax_layout.Layout
    ) -> None:
        super().__init__(jax_layout.stored_dtype(dtype), shape, layout.boxes)
        if jax_layout.is_key(leaf.dtype):
            self.framework = key_type(jax_layout.key_algorithm(leaf.dtype)[0])
        if not jax_layout.is_in_host_memory(layout, dtype):
            elements = sum(math.prod(sizes) for _, sizes in self.boxes)
            self.staged_bytes = max(elements * dtype.itemsize, 1)


class _Source(_JaxArray):
    def __init__(self, leaf: Any) -> None:
        array = _key_data(leaf) if jax_layout.is_key(leaf.dtype) else leaf
        layout = jax_layout.layout_of(array.sharding, array.shape)
        # A save compares the replicas that devices hold, but a load reads each box once.
        layout = layout._replace(boxes=list(layout.by_device.values()))
        super().__init__(leaf, array.dtype, array.shape, layout)
        if len(layout.boxes) == 1:
            self._shards = [array.addressable_data(0)]
        else:
            by_device = {shard.device: shard.data for shard in array.addressable_shards}
            self._shards = [by_device[device] for device in layout.by_device]
        if self.staged_bytes:
            self.is_sliceable = True
            self.device_identity = f"jax {id(leaf)}"
            self.is_hashed_on_device = (
                _can_compute(array)
                and jax_sums.can_sum(array.dtype)
                and not jax_layout.is_packed(array.dtype)
            )
        else:
            # While these views last, JAX copies a buffer that is donated, and leaves it as it is.
            self.host = [np.asarray(shard) for shard in self._shards]

    @classmethod
    @_own_context()
    def sum_blocks(cls, arrays: list["_Source"]) -> list[BlockSums]:
        return jax_sums.sum_blocks([shard for array in arrays for shard in array._shards])

    def part(self, shard: int, box: Box) -> "_Part":
        origin = self.boxes[shard][0]
        return self._shards[shard], [a - b for a, b in zip(box[0], origin, strict=True)], box[1]

    @staticmethod
    def new_mover(*, for_load: bool) -> Mover:
        return _Fetcher()


# A shard, and the offsets and sizes of a box within it.
_Part = tuple[Any, Dims, Dims]


class _Fetcher:
    """JAX allocates the host copies itself."""

    def __init__(self) -> None:
        self._waves: deque[list[NDArray[Any]]] = deque()

    def stage(self, parts: list[_Part], peak_bytes: int) -> list[NDArray[Any]]:
        self._waves.append(fetch(parts))
        return self._waves[-1]

    def release(self) -> None:
        self._waves.popleft()

    def extract(self, parts: list[Any], snapshot: SnapshotMemory) -> Callable[[], None]:
        """None lags, as the next step may donate its array."""
        batch: list[tuple[_Part, int]] = []
        size = 0
        for number, (part, at, _) in enumerate(parts, 1):
            batch.append((part, at))
            size += math.prod(part[2]) * part[0].dtype.itemsize
            if size < _core.PIECE_BYTES and number < len(parts):
                continue
            for (_, at), host in zip(batch, fetch([part for part, _ in batch]), strict=True):
                np.copyto(np.ndarray(host.shape, host.dtype, snapshot.bytes, at), host)
            batch, size = [], 0
        return lambda: None


@_own_context()
def fetch(parts: list[_Part]) -> list[NDArray[Any]]:
    """All that leaves a device does so here, but for block sums."""
    pending = [_cut(*part) for part in parts]
    for array in pending:
        if isinstance(array, jax.Array):
            array.copy_to_host_async()
    return [np.asarray(array) for array in pending]


def _cut(shard: Any, offsets: Dims, sizes: Dims) -> Any:
    if tuple(sizes) == shard.shape:
        return _second_handle(shard)
    if not _can_compute(shard):
        return _to_host(shard)[tuple(map(slice, offsets, np.add(offsets, sizes)))]
    return jax.lax.dynamic_slice(shard, offsets, sizes)


def _can_compute(shard: Any) -> bool:
    return not str(shard.sharding.memory_kind).endswith("_host")


def _to_host(shard: Any) -> NDArray[Any]:
    return np.asarray(_second_handle(shard))


def _second_handle(shard: Any) -> Any:
    """An array keeps its host copy for as long as it lives, so the copy is made of another."""
    return jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])


class _Target(_JaxArray):
    """Of its leaf, only the shape, the dtype and the sharding count."""

    is_replaced = True

    def __init__(self, leaf: Any) -> None:
        self._leaf = leaf
        self._sharding = _concrete_sharding(leaf)
        self._dtype, shape = leaf.dtype, tuple(leaf.shape)
        if jax_layout.is_key(leaf.dtype):
            self._dtype = np.dtype(np.uint32)
            shape += jax_layout.key_algorithm(leaf.dtype)[1]
        elif (narrow := jax.dtypes.canonicalize_dtype(leaf.dtype)) != leaf.dtype:
            raise CheckpointError(
                f"JAX would narrow {leaf.dtype} to {narrow}, as its 64-bit mode is off; set "
                f"jax_enable_x64, load into a NumPy array, or ask for {narrow} with cast=True"
            )
        sharding = self._sharding or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        super().__init__(leaf, self._dtype, shape, jax_layout.layout_of(sharding, shape))
        self._loaded = None
        if not self.staged_bytes:
            self.blank()

    def blank(self) -> None:
        self.host = [_aligned(sizes, self._dtype) for _, sizes in self.boxes]

    @_own_context()
    def upload(self) -> None:
        self._loaded = self._place().block_until_ready()

    @_own_context()
    def replacement(self) -> Any:
        if self._loaded is None and not self.host:
            self.blank()  # it has no elements here, and so was never staged
        array = self._place() if self._loaded is None else self._loaded
        if jax_layout.is_key(self._leaf.dtype):
            algorithm = jax_layout.key_algorithm(self._leaf.dtype)[0]
            return jax.random.wrap_key_data(array, impl=algorithm)
        return jax_private.with_weak_type(array) if self._leaf.weak_type else array

    def _place(self) -> Any:
        if self._sharding is None:
            return jax.device_put(self.host[0])
        if not self.boxes:
            return jax.make_array_from_single_device_arrays(
                tuple(self.shape), self._sharding, [], dtype=self._dtype
            )
        shape, by_box = tuple(self.shape), dict(zip(self.boxes, self.host, strict=True))
        return jax.make_array_from_callback(
            shape,
            self._sharding,
            lambda index: by_box[jax_layout.box_of(index, shape)],
            self._dtype,
        )


def _concrete_sharding(leaf: Any) -> Any:
    """None for an array that JAX may move, which jit accepts beside arrays on any devices."""
    sharding = leaf.sharding
    if isinstance(leaf, jax.Array):
        return sharding if leaf.committed or len(sharding.device_set) > 1 else None
    mesh = getattr(sharding, "mesh", None)
    if not isinstance(mesh, jax.sharding.AbstractMesh):
        return sharding
    if mesh.empty:
        return None
    current = jax.sharding.get_mesh()
    if current.shape != mesh.shape:
        raise CheckpointError(
            "its sharding has an abstract mesh, which names no devices; load within "
            "jax.set_mesh(mesh), or give it a NamedSharding of the real mesh"
        )
    return sharding.update(mesh=current)


def _aligned(shape: Dims, dtype: np.dtype[Any]) -> NDArray[Any]:
    """JAX's CPU devices adopt such memory, and copy any other."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _core.STAGING_ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _core.STAGING_ALIGNMENT)
