"""How JAX's arrays leave their devices, and how its processes pass bytes to each other."""

from unittest import mock

import numpy as np
import pytest
from jax_job import as_on_accelerators, assert_holds, like, on_mesh, place, ramp

import shardkeep
from shardkeep._adapters.jax import arrays

MIB = 1 << 20


def test_a_snapshot_keeps_its_memory_in_flight_from_all_devices(path):
    wholes = {str(n): ramp(4, MIB // 4, start=n) for n in range(12)}
    state = {name: place(whole, on_mesh((4,), "x")) for name, whole in wholes.items()}
    in_flight, peaks, start_fetch = [], [], arrays.start_fetch

    def start(part):
        in_flight.append(part.shard.device)
        peaks.append((len(in_flight), len(set(in_flight))))
        return start_fetch(part)

    with (
        as_on_accelerators(),
        mock.patch.object(arrays, "start_fetch", start),
        mock.patch.object(
            arrays, "finish_fetch", lambda one: (in_flight.pop(0), np.asarray(one))[1]
        ),
    ):
        shardkeep.async_save(path, state, memory=32 * MIB).result()
    assert max(peaks) == (16, 4)  # of 1 MiB each, in the power of two that is left for staging
    assert all(np.array_equal(value, wholes[name]) for name, value in shardkeep.load(path).items())


@pytest.mark.parametrize("spec", [(), (None, ("x", "y"))])
def test_processes_share_their_reads(three_by_two, path, spec):
    whole = ramp(1200, 1200)
    shardkeep.save(path, {"w": whole})

    def work(_):
        sharding, report = on_mesh((3, 2), *spec), shardkeep.LoadReport()
        with as_on_accelerators():
            into = {"w": like(whole, sharding)}
            loaded = shardkeep.load(path, into, share_reads=True, report=report)
        assert_holds(loaded["w"], whole, sharding)
        return report.bytes

    assert whole.nbytes <= three_by_two.run(work)[0] <= 1.05 * whole.nbytes
