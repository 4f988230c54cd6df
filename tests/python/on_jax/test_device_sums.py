"""The first level of a fingerprint, as JAX computes it on a device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_job import as_on_accelerators, assert_holds, like, on_mesh, ramp

import shardkeep
from shardkeep._adapters.jax.block_sums import sum_blocks
from support.block_sums import noise, sums_of


def test_the_sums_are_exact_for_any_dtype_and_size():
    raw = noise(48_000)
    dtypes = (np.uint8, np.int8, np.float16, jnp.bfloat16, np.uint32, np.float32)
    hosts = [raw.view(dtype).reshape(100, -1) for dtype in dtypes]
    hosts += [raw[:16_385], raw[:0], raw[7], raw > 99, raw[::-1].view(np.int8).reshape(100, -1)]
    for host, sums in zip(hosts, sum_blocks(list(map(jnp.asarray, hosts))), strict=True):
        np.testing.assert_equal(sums, sums_of(host.tobytes()))


def test_devices_of_one_process_that_differ_each_keep_their_version(path):
    sharding = on_mesh((4,))
    wholes = [ramp(1024, 1024) for _ in range(4)]
    wholes[2][500, 7] += 1
    parts = list(map(jax.device_put, wholes, jax.devices()))
    array = jax.make_array_from_single_device_arrays((1024, 1024), sharding, parts)
    with as_on_accelerators(), pytest.warns(UserWarning, match="'w'.*other devices of rank 0"):
        shardkeep.save(path, {"w": array})
    target = {"w": like(wholes[0], sharding)}
    with pytest.raises(shardkeep.MismatchError, match="from_rank") as caught:
        shardkeep.load(path, target)
    assert caught.value.key == "w"
    assert_holds(shardkeep.load(path, target, from_rank="lowest")["w"], wholes[0], sharding)
    with shardkeep.open(path) as opened:
        assert sorted(float(opened[name][500, 7]) for name in opened) == [512_007, 512_008]
