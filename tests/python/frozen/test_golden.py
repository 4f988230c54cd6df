"""A checkpoint that a release stored opens, whole, in every later one."""

import hashlib
import json
import pickle
import shutil
import tarfile
from collections import deque
from pathlib import Path

import golden_states as states
import numpy as np
import pytest
import torch

import shardkeep
from support.command import report
from support.moments import moments
from support.scaled import Scaled
from support.tools import assert_same, needs_torch

DIGESTS = {
    "format-1": "562eab1020874366172f8d4c03acc990c292ca22f5b2b4b12459b61dce94ed88",
    "optimizer-by-position": "1b3721a6bf706455f7a7a43393ee63dd7b8a92fd990e77be98f5b205299f0328",
    "optimizer-by-name": "24814a370b6a6a9a8488406a206ff3bc45c40232e0c32bd797ba351387e718f3",
    "optimizer-alone": "763264aa6c30554e045f1c363e18459c11f6e7a7c6ee70f28665d06bf351e5e9",
    "records": "8ffba894d9b1e8152cdfa84d22d8453f73b6c9c603b962cec56038875e3e55b5",
    "tiers": "896d6f7b780fdbc51c02633593454d417cb507ed5d1fe02ed46fd73dce3d4030",
}


def unpack(name, root):
    file = Path(__file__).with_name(f"{name}.tar.xz")
    assert hashlib.sha256(file.read_bytes()).hexdigest() == DIGESTS[name], "it must never be remade"
    with tarfile.open(file) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(root)
    return root


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return unpack("format-1", tmp_path_factory.mktemp("golden"))


def exact(thing):
    if isinstance(thing, Scaled):
        return thing.parts()
    if isinstance(thing, torch.Tensor):
        return thing.dtype, thing.shape, thing.reshape(-1).view(torch.uint8).tolist()
    if isinstance(thing, np.ndarray):
        return thing.dtype, thing.shape, thing.tobytes()
    if isinstance(thing, shardkeep.Sharded):
        return exact(thing.pieces)
    if isinstance(thing, shardkeep.PerRank):
        return "PerRank", exact(thing.value)
    if isinstance(thing, dict):
        return type(thing), getattr(thing, "default_factory", None), exact(list(thing.items()))
    if isinstance(thing, (list, tuple, deque)):
        return type(thing), list(map(exact, thing))
    return type(thing), thing


@needs_torch("2.8")
def test_every_kind_of_node_key_and_dtype(golden):
    loaded = shardkeep.load(golden / "kinds", allow=[Scaled, states.Moments])
    assert exact(loaded) == exact(states.kinds())
    assert loaded["tied"]["first"] is loaded["tied"]["second"]
    assert exact(shardkeep.load(golden / "root")) == exact(states.ramp(3))


@pytest.mark.parametrize("host", ["host0", "host1"])
def test_every_layout_from_either_copy(golden, host):
    with pytest.warns(UserWarning, match="'differs'"):
        loaded = shardkeep.load(golden / host / "sharded", per_rank="all")
    ranks = [states.sharded(rank) for rank in range(states.RANKS)]
    expected = states.wholes() | {
        "declared": [state["declared"].value for state in ranks],
        "differs": 0,
        "stages": ranks[0]["stages"] | ranks[-1]["stages"],
    }
    assert exact(loaded) == exact(expected)


def test_an_upload_of_several_files_pieces_and_parts(golden):
    np.testing.assert_equal(shardkeep.load(golden / "uploaded"), states.large())


def test_a_managers_steps_are_still_its_own(golden, path):
    shutil.copytree(golden / "run", path)
    with shardkeep.Manager(path, keep=1, keep_best=1) as manager:
        assert exact(tuple(manager.restore())) == exact((20, states.plain(20)))
        manager.save(30, states.plain(30))
        assert (manager.steps(), manager.best_step()) == ([10, 30], 10)


def test_what_was_saved_over_stock_for_torch_xla_and_by_jax(golden):
    assert exact(shardkeep.load(golden / "over-stock")) == exact(states.plain(1))
    assert exact(shardkeep.load(golden / "for-xla")) == exact(states.plain(0))
    state = {"key": np.zeros(2, np.uint32), "weight": np.zeros(3, np.int32)}
    shardkeep.load(golden / "jax", state)
    assert (state["key"].tolist(), state["weight"].tolist()) == ([0, 5], [0, 1, 2])


@pytest.mark.parametrize(
    "name", ["kinds", "root", "uploaded", "for-xla", "jax", "host0/sharded", "run/step-10"]
)
def test_the_command_finds_every_byte_sound(golden, name):
    assert report("verify", golden / name)["ok"]


def resume(path, order):
    model = states.layers(order)
    optimizer = states.optimizer_of(model, rates=(1, 1))
    shardkeep.load(path, {"model": model, "optimizer": optimizer})
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.25]
    assert_same(moments(model, optimizer), states.moments())


def test_an_optimizer_that_was_saved_by_position(path):
    assert "optimizer.state.0.exp_avg" in shardkeep.open(unpack("optimizer-by-position", path))
    resume(path, "abc")
    with pytest.raises(shardkeep.MismatchError, match="in another order"):
        resume(path, "cab")


def test_an_optimizer_that_was_saved_by_name(path):
    resume(unpack("optimizer-by-name", path), "cab")


def test_an_optimizer_that_was_saved_without_its_model(path):
    def load(names):
        model = states.layers(names)
        shardkeep.load(path, {"optimizer": (optimizer := states.optimizer_of(model, (1, 1)))})
        return moments(model, optimizer)

    unpack("optimizer-alone", path)
    assert_same(load("abc"), states.moments())
    with pytest.raises(shardkeep.MismatchError, match="not where it was saved"):
        load("cab")


def test_a_run_with_a_local_tier_and_stable_files(ranks, path):
    def resume(rank):
        with shardkeep.Manager(path / "run", local=path / f"host{rank}") as manager:
            assert manager.drained_step() == 4
            step, state = manager.restore()
        assert exact((step, state)) == exact((5, states.frozen(5)))

    (manifest,) = unpack("tiers", path).glob("run/step-4/manifest.*.json")
    assert json.loads(manifest.read_bytes())["stable_arrays"] == 1
    assert exact(shardkeep.load(path / "run")) == exact(states.frozen(4))
    for mark in path.glob("host*/local-tier.*"):  # the root has moved
        mark.write_text(f"{path / 'run'}\n")
    ranks.run(2, resume)
    assert exact(shardkeep.load(path / "run")) == exact(states.frozen(5))
    assert report("verify", path / "run/step-5")["ok"]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return unpack("records", tmp_path_factory.mktemp("records"))


def test_a_long_runs_notes_and_index(records, path):
    manager = shardkeep.Manager(shutil.copytree(records / "run", path), best="min")
    assert [one.step for one in manager.history() if one.state == "abandoned"] == [19, 20]
    assert manager.best_step() == 7
    assert exact(tuple(manager.restore())) == exact((18, states.plain(18)))
    with pytest.raises(shardkeep.CheckpointError, match="pinned"):
        manager.delete(2)


def test_replicas_that_differ(records):
    for rank in (0, 1):
        loaded = shardkeep.load(records / "replicas", from_rank=rank)
        assert exact(loaded) == exact({"w": states.replica(rank)})


def test_the_storage_meta_of_dcps_calls(records, path):
    (shutil.copytree(records / "stand-in", path) / ".metadata").unlink()
    report("repair", path)
    rebuilt, saved = (
        pickle.loads((one / ".metadata").read_bytes()) for one in (path, records / "stand-in")
    )
    assert rebuilt.storage_meta == saved.storage_meta
    assert rebuilt.storage_meta.checkpoint_id.name == "stand-in"


def test_moments_that_a_layout_map_has_fused(records):
    model = torch.nn.ModuleDict({"ab": torch.nn.Linear(4, 8), "c": torch.nn.Linear(4, 4)})
    optimizer = states.optimizer_of(model, rates=(1, 1))
    shardkeep.load(records / "fused", {"model": model, "optimizer": optimizer})
    expected = torch.cat([states.moments()[f"{name}.weight"]["exp_avg"] for name in "ab"])
    assert_same(moments(model, optimizer)["ab.weight"]["exp_avg"], expected)


def test_a_models_record_still_gives_its_folder(records, path):
    shardkeep.convert(records / "model", path, to="hf", prefix="model")
    assert "experts.0" not in "".join(shardkeep.open(records / "model"))
    assert report("diff", path, records / "folder")["ok"]
    assert json.loads((path / "config.json").read_text())["model_type"] == "mixtral"


def test_they_cover_the_format(golden):
    manifests = [json.loads(file.read_bytes()) for file in golden.rglob("manifest.*.json")]
    layouts = [layout for manifest in manifests for layout in manifest["layouts"]]
    nodes = [manifest["nodes"] for manifest in manifests]
    for field in ("replaces", "flat_names", "copies", "step", "metric"):
        assert any(manifest.get(field) for manifest in manifests), field
    assert any(manifest["lanes"] > 1 for manifest in manifests)
    assert any(manifest["arrays"]["opaque"] for manifest in manifests)
    assert any(isinstance(group, dict) for manifest in manifests for group in manifest["groups"])
    assert {field for layout in layouts for field in layout} == {
        "shape",
        "holders",
        "cuts",
        "boxes",
    }
    assert len({kind for table in nodes for kind in table["kind"]["words"]}) == 7
    assert any(table["dcp_names"] for table in nodes)
    assert any("jax[threefry2x32]" in table["type"]["words"] for table in nodes)
