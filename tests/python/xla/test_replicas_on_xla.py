"""Replicas on XLA devices are compared there, and processes never save over each other."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from spmd import holds, place

import shardkeep
from support.block_sums import noise, sums_of
from support.tools import bits, ramp


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("spec", [None, ("x", None), (None, "y")])
def test_each_device_sums_its_own_shard_exactly(ranks, dtype, spec):
    def work(rank):
        from shardkeep._xla import arrays

        # Without this bit there is no NaN, whose bits a transfer need not keep.
        raw = torch.from_numpy(noise(80_000) & 0xBF)
        whole = raw.view(dtype).reshape(8, -1)
        array = arrays.adapt(place(whole, (4, 2), spec), for_load=False)
        assert array.is_hashed_on_device
        for (offsets, sizes), sums in zip(array.boxes, array.sum_blocks([array]), strict=True):
            part = whole[tuple(slice(at, at + n) for at, n in zip(offsets, sizes, strict=True))]
            np.testing.assert_equal(sums, sums_of(bytes(bits(part))))

    ranks.run(2, work)


@pytest.mark.parametrize("spec", [None, (None, "y")], ids=["whole", "sharded"])
@pytest.mark.parametrize("columns", [1024, 1023], ids=["even", "padded"])
def test_hosts_whose_replicas_differ_in_one_element_get_their_own_back(ranks, path, spec, columns):
    def work(rank):
        whole = ramp(1024, columns)
        whole[700, 3] += rank
        shardkeep.save(path, {"w": place(whole, (4, 2), spec)})
        target = place(torch.zeros_like(whole), (4, 2), spec)
        shardkeep.load(path, {"w": target})
        assert holds(target, whole)

    ranks.warn(2, work, "'w'", "differ")


@pytest.mark.parametrize("is_stand_in", [False, True])
def test_processes_without_a_process_group_do_not_each_save_alone(ranks, path, is_stand_in):
    def save(rank):
        import shardkeep.dcp

        state = {"w": place(ramp(2) + rank)}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "is_initialized", lambda: False)
            if is_stand_in:
                shardkeep.dcp.save(state, checkpoint_id=path)
            else:
                shardkeep.save(path, state)

    ranks.fail(
        2, save, "2 processes", "init_process_group", 'group="self"', kind=shardkeep.UsageError
    )
    assert not path.exists()
    ranks.run(2, lambda rank: shardkeep.save(path / str(rank), place(ramp(2)), group="self"))
    assert shardkeep.load(path / "1").tolist() == [0, 1]
