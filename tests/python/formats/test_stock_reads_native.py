"""Stock DCP reads our checkpoints."""

import io
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as stock
from torch.distributed._tensor import Shard
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import shardkeep
from shardkeep import PerRank
from support.tools import distribute, files_in, python, ramp

pytestmark = pytest.mark.every_torch


def plain_state():
    tied = ramp(3)
    return {
        "model": {"a": tied, "b": tied, "scalar": ramp(), "none": ramp(4, 0), "t": ramp(2, 3).T},
        "dtypes": [
            ramp(4).to(d) for d in (torch.bfloat16, torch.float8_e5m2, torch.bool, torch.cfloat)
        ],
        "optim": {"groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": [0, 1]}]},
        "step": 7,
    }


STOCK_READER = """
    import sys, torch, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
    from torch.utils._pytree import tree_map

    path, template, loaded, converted = sys.argv[1:]
    blank = lambda x: torch.ones(x.shape).to(x.dtype) if isinstance(x, torch.Tensor) else None
    state = tree_map(blank, torch.load(template))
    dcp.load(state, checkpoint_id=path)
    torch.save(state, loaded)
    dcp_to_torch_save(path, converted)
"""


def test_stock_reads_a_sharded_checkpoint_without_shardkeep(ranks, path, tmp_path):
    def save(rank):
        sharded = distribute(ramp(301, 503), (2, 2), Shard(0), Shard(1))
        shardkeep.save(path, plain_state() | {"sharded": sharded})

    ranks.run(4, save)
    expected = plain_state() | {"sharded": ramp(301, 503)}
    files = [tmp_path / name for name in ("template", "loaded", "converted")]
    torch.save(expected, files[0])
    python(STOCK_READER, path, *files, without=["shardkeep"])
    for file in files[1:]:
        torch.testing.assert_close(torch.load(file), expected, rtol=0, atol=0)


def test_a_tensor_cut_into_pieces_is_valid_aligned_zips(path):
    large = torch.arange(20_000_000, dtype=torch.int32).reshape(1, 5, -1)
    shardkeep.save(path, {"large": large, "small": ramp(3), "value": "text"})
    places = stock.FileSystemReader(path).read_metadata().storage_data
    assert sum(index.fqn == "large" for index in places) == 2
    files = files_in(path)
    for index, place in places.items():
        item = files[place.relative_path][place.offset : place.offset + place.length]
        assert zipfile.ZipFile(io.BytesIO(item)).testzip() is None
        if index.fqn == "large":
            first = large[0, index.offset[1], :4].clone().numpy().tobytes()
            assert (place.offset + item.index(first)) % 4096 == 0
    state = {"large": torch.zeros_like(large)}
    stock.load(state, checkpoint_id=path)
    assert torch.equal(state["large"], large)


def convert(path):
    dcp_to_torch_save(path, path / "converted.pt")
    return torch.load(path / "converted.pt", weights_only=False)


def test_what_stock_cannot_express_still_converts(path):
    shardkeep.save(path, {1: {"x": 1}, "1": 2, "a.b": 3, "a": {"b": 4}})
    assert convert(path) == {"1.x": 1, "1": 2, "a.b": 3, "a.b#2": 4}
    shardkeep.save(path, {"n": np.array([3], ml_dtypes.int4), "pair": (np.ones(1), 2)})
    converted = convert(path)
    assert (converted["n"].dtype, converted["n"].item()) == (torch.uint8, 3)
    assert converted["pair"] == [1, 2]
    shardkeep.save(path, np.ones(1))
    assert convert(path) == {"state": 1}


def test_stock_sees_the_lowest_ranks_version_and_every_ranks_keys(ranks, path):
    def save(rank):
        shardkeep.save(path, {"seed": rank, "own": PerRank(rank), "loader": {f"dp{rank}": rank}})

    ranks.warn(2, save, "'seed'")
    assert convert(path) == {"seed": 0, "own": 0, "own@rank1": 1, "loader": {"dp0": 0, "dp1": 1}}


def test_stock_gives_each_rank_its_own_keys_of_a_plain_dict(ranks, path):
    def work(rank):
        shardkeep.save(path, {"loader": {f"dp{rank}": 10 + rank}, "train": {"step": 7}})
        state = {"loader": {f"dp{rank}": 0}, "train": (train := {"step": 0})}
        stock.load(state, checkpoint_id=path)
        return state["loader"], train

    assert ranks.run(2, work) == [({f"dp{rank}": 10 + rank}, {"step": 7}) for rank in range(2)]
