"""Real JAX processes, and arrays whose every element is known."""

import contextlib
import faulthandler
import functools
import math
import os
import signal

import cloudpickle
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from support.ranks import Ranks, free_port, outcome_of


def _join(processes, devices, port, rank):
    jax.config.update("jax_num_cpu_devices", devices)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        processes,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    assert jax.device_count() == processes * devices


def _serve(pipe, rank, join):
    faulthandler.register(signal.SIGUSR1)
    join(rank)
    pipe.send("ready")
    with contextlib.suppress(EOFError):
        while True:
            work, *_, directory = cloudpickle.loads(pipe.recv_bytes())
            os.chdir(directory)
            pipe.send_bytes(cloudpickle.dumps(outcome_of(work, rank)))
            pipe.recv()


class Job:
    """JAX's runtime starts once in a process, so a job keeps its size."""

    def __init__(self, processes, devices):
        self._ranks = Ranks(functools.partial(_join, processes, devices, free_port()), _serve)
        self.close = self._ranks.close
        for verb in ("attempt", "run", "fail", "warn"):
            setattr(self, verb, functools.partial(getattr(self._ranks, verb), processes))


def ramp(*shape, start=0, dtype=np.float32):
    return np.arange(start, start + math.prod(shape)).reshape(shape).astype(dtype)


def on_mesh(mesh_shape, *spec):
    mesh = Mesh(np.reshape(jax.devices(), mesh_shape), tuple("xy"[: len(mesh_shape)]))
    return NamedSharding(mesh, PartitionSpec(*spec))


def place(whole, sharding):
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)


def like(whole, sharding):
    return jax.ShapeDtypeStruct(whole.shape, whole.dtype, sharding=sharding)


def assert_holds(array, whole, sharding):
    assert (array.shape, array.dtype, array.sharding) == (whole.shape, whole.dtype, sharding)
    for shard in array.addressable_shards:
        assert np.asarray(shard.data).tobytes() == whole[shard.index].tobytes()


@contextlib.contextmanager
def as_on_accelerators():
    """Stages CPU arrays as any others are. Yields the bytes of each copy from a device.

    JAX has no way to make a CPU device pass for an accelerator, so this patches the adapter.
    """
    from unittest import mock

    from shardkeep._adapters.jax import arrays, layouts

    copies, finish_fetch = [], arrays.finish_fetch

    def counted(array):
        copies.append(array.nbytes)
        return finish_fetch(array)

    with (
        mock.patch.object(layouts, "is_in_host_memory", return_value=False),
        mock.patch.object(arrays, "finish_fetch", counted),
    ):
        yield copies
