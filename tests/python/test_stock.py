"""Stock DCP reads our checkpoints, and shardkeep.dcp takes its place."""

import io
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as stock
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import Shard

import shardkeep
import shardkeep.dcp as dist_cp
from shardkeep import CheckpointError, PerRank
from support.tools import distribute, files_in, python, ramp

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def plain_state():
    tied = ramp(3)
    return {
        "model": {"a": tied, "b": tied, "scalar": ramp(), "none": ramp(4, 0), "t": ramp(2, 3).T},
        "dtypes": [
            ramp(4).to(d) for d in (torch.bfloat16, torch.float8_e5m2, torch.bool, torch.cfloat)
        ],
        "optim": {"state": {}, "groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": [0, 1]}]},
        "step": 7,
    }


STOCK_READER = """
    import sys, torch, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
    from torch.utils._pytree import tree_map

    path, template, loaded, converted = sys.argv[1:]
    blank = lambda x: torch.ones_like(x) if isinstance(x, torch.Tensor) else None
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


def stand_in_state(fill):
    model = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(model.weight, fill)
    return {
        "model": model,
        "pair": (ramp(1) * 0 + fill, fill),
        "array": np.full(2, fill),
        "n": {"k": fill},
    }


@pytest.mark.parametrize("loader", [stock, dist_cp], ids=["stock", "shardkeep"])
def test_the_stand_in_saves_what_stock_would(path, tmp_path, loader):
    metadata = dist_cp.save(stand_in_state(3), dist_cp.FileSystemWriter(path))
    theirs = stock.save(stand_in_state(3), checkpoint_id=tmp_path / "stock")
    assert type(metadata) is stock.Metadata
    assert metadata == pickle.loads((path / ".metadata").read_bytes())
    assert theirs.state_dict_metadata.items() <= metadata.state_dict_metadata.items()
    assert theirs.planner_data.items() <= metadata.planner_data.items()

    state = stand_in_state(0)
    reader, planner = dist_cp.FileSystemReader(path), dist_cp.DefaultLoadPlanner()
    assert loader.load(state, storage_reader=reader, planner=planner) is None
    assert state["model"].weight.unique().item() == 3
    assert (state["pair"], state["array"].tolist(), state["n"]) == ((3, 3), [3, 3], {"k": 3})


def test_a_native_load_never_leaves_a_pickled_arrays_target_unfilled(path):
    dist_cp.save(stand_in_state(3), checkpoint_id=path)
    for target in ({"array": np.zeros(2, int)}, {"pair": (ramp(1), 0)}):
        with pytest.raises(CheckpointError, match="is a value in the checkpoint"):
            shardkeep.load(path, target)


def test_the_stand_in_warns_where_stock_is_silent(path):
    dist_cp.save({"m": {"w": ramp(2), "b": ramp(1)}, "lock": zipfile.ZipInfo()}, checkpoint_id=path)
    state = {"m": {"w": torch.zeros(2).half()}, "lock": None}
    with pytest.warns(UserWarning, match="shardkeep") as caught:
        dist_cp.load(state, checkpoint_id=path)
    assert state["m"]["w"].tolist() == [0, 1]
    for phrase, warning in zip(("'m.b'", "float32 to float16", "ZipInfo"), caught, strict=True):
        assert phrase in str(warning.message)
        assert warning.filename == __file__


def test_the_stand_in_follows_stocks_options(path):
    dist_cp.save({"a": 1}, checkpoint_id=path)
    with pytest.raises(CheckpointError, match="overwrite=False"):
        dist_cp.save({"a": 2}, storage_writer=dist_cp.FileSystemWriter(path, overwrite=False))
    state = {"a": 0, "b": 0}
    with pytest.raises(CheckpointError, match="lacks 'b'"):
        dist_cp.load(state, checkpoint_id=path)
    dist_cp.load(
        state, checkpoint_id=path, planner=stock.DefaultLoadPlanner(allow_partial_load=True)
    )
    assert state == {"a": 1, "b": 0}
    with pytest.raises(CheckpointError, match="checkpoint_id="):
        dist_cp.save(state)


def test_a_planner_with_hooks_goes_to_stock(path):
    class Doubling(stock.DefaultSavePlanner):
        def transform_object(self, item, tensor):
            return 2 * tensor

    with pytest.warns(UserWarning, match="stock DCP does this save.*Doubling"):
        dist_cp.save({"w": ramp(2)}, checkpoint_id=path, planner=Doubling())
    assert convert(path)["w"].tolist() == [0, 2]


def test_stock_and_shardkeep_take_turns_on_one_path(path):
    def stand_in_load():
        state = {"step": 0}
        dist_cp.load(state, checkpoint_id=path)
        return state["step"]

    stock.save({"step": 1}, checkpoint_id=path)
    with pytest.raises(CheckpointError, match="stock DCP wrote this checkpoint"):
        shardkeep.load(path)
    (path / "meta.pt").write_text("a framework's own file")

    shardkeep.save(path, {"step": 2})
    assert not list(path.glob("__*.distcp"))
    assert (path / "meta.pt").exists()
    assert stand_in_load() == 2

    with pytest.warns(UserWarning, match="overwrit"):
        stock.save({"step": 3}, checkpoint_id=path)
    with pytest.raises(CheckpointError, match='two checkpoints; pass prefer="shardkeep"'):
        shardkeep.load(path)
    assert shardkeep.load(path, prefer="shardkeep") == {"step": 2}
    with pytest.warns(UserWarning, match="stock DCP does this load"):
        assert stand_in_load() == 3


def test_a_replaced_stock_index_that_lingers_is_no_conflict(path):
    stock.save({"step": 1}, checkpoint_id=path)
    replaced = (path / ".metadata").read_bytes()
    shardkeep.save(path, {"step": 2})
    (path / ".metadata").write_bytes(replaced)  # as after a crash just past the commit
    assert shardkeep.load(path) == {"step": 2}


def test_the_stand_in_speaks_up_where_it_does_nothing_of_its_own(path):
    with pytest.raises(CheckpointError, match="a path as checkpoint_id="):
        dist_cp.save({"a": 1}, str(path))
    with pytest.warns(UserWarning, match="async_save is stock DCP's own"):
        assert dist_cp.async_save is stock.async_save
    dist_cp.save({"a": 1}, checkpoint_id=path)
    planner = stock.DefaultLoadPlanner(allow_partial_load=True)
    with pytest.warns(UserWarning, match="loading nothing"):
        dist_cp.load({"b": 0}, checkpoint_id=path, planner=planner)
