"""Saves and loads on buckets, by two hosts that each hold every shard twice, beside stock DCP."""

import os

import pytest
import torch
import torch.distributed.checkpoint as stock
from spmd import holds, place, prepare

import shardkeep.dcp
from support.ranks import Ranks
from support.servers import gcsfs_options
from support.tools import SENTINEL, assert_same, ramp

pytestmark = pytest.mark.storage
TWICE_ON_EACH_HOST = (4, 2), (None, "y")
EACH_SHARD_ONCE = (8,), ("x", None)


@pytest.fixture(scope="module")
def ranks(cloud):
    pool = Ranks(prepare)
    yield pool
    pool.close()


def weights(version):
    return {"weight": ramp(8, 2, start=version), "bias": ramp(2, start=version)}


def save_and_load(dcp, path, versions, layout=TWICE_ON_EACH_HOST):
    """Whether each version came back, straight after its save."""
    from torch_xla.experimental.distributed_checkpoint import SPMDLoadPlanner, SPMDSavePlanner

    def on_devices(state):
        return {"weight": place(state["weight"], *layout), "bias": place(state["bias"])}

    exact = []
    for version in versions:
        saved = weights(version)
        dcp.save(
            on_devices(saved), storage_writer=dcp.FileSystemWriter(path), planner=SPMDSavePlanner()
        )
        state = on_devices({name: torch.full_like(t, SENTINEL) for name, t in saved.items()})
        dcp.load(state, storage_reader=dcp.FileSystemReader(path), planner=SPMDLoadPlanner())
        exact.append(all(holds(state[name], saved[name]) for name in saved))
    return exact


def test_through_two_mounts(ranks, mounts):
    exact = ranks.run(2, lambda _: save_and_load(shardkeep.dcp, "ckpt", range(20)), mounts)
    assert exact == [[True] * 20] * 2
    assert len(os.listdir(mounts[1] / "ckpt")) == 3


def test_stock_drops_the_weight_there(ranks, mounts):
    for outcome in ranks.attempt(2, lambda _: save_and_load(stock, "ckpt", [0]), mounts):
        assert "KeyError: 'weight'" in outcome.error


def test_stock_fails_there_even_where_it_drops_nothing(ranks, mounts, tmp_path):
    def work(rank):
        return save_and_load(stock, "ckpt", range(5), EACH_SHARD_ONCE)

    assert ranks.run(2, work, [tmp_path] * 2) == [[True] * 5] * 2  # on a disk
    outcomes = ranks.attempt(2, work, mounts)
    assert any(o.error_type == "CheckpointException" or False in o.value for o in outcomes)


def test_by_url_and_then_with_stock(ranks, url, tmp_path):
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

    exact = ranks.run(2, lambda _: save_and_load(shardkeep.dcp, url, range(5)), [tmp_path] * 2)
    assert exact == [[True] * 5] * 2
    assert list(tmp_path.iterdir()) == []
    options = gcsfs_options() if url.startswith("gs") else {}
    stock.load(state := weights(-9), storage_reader=FsspecReader(url, **options))
    assert_same(state, weights(4))
