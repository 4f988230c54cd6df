"""Users' own planners run their hooks on shardkeep's engine."""

import dataclasses
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock

import shardkeep
import shardkeep.dcp as dist_cp
from shardkeep import MismatchError, UnsupportedError
from support.tools import Shard, assert_same, distribute, needs_torch, ramp, whole

pytestmark = pytest.mark.every_torch


def state(fill=1):
    sharded = distribute(ramp(5, 3) * fill, (dist.get_world_size(),), Shard(0))
    return {"model": {"w": sharded, "layers": [ramp(2) * fill, ramp(3) * fill]}, "step": 7 * fill}


def gathered(loaded):
    model = loaded["model"]
    return whole(model["w"]).tolist(), [layer.tolist() for layer in model["layers"]], loaded["step"]


EXPECTED = (ramp(5, 3).tolist(), [[0, 1], [0, 1, 2]], 7)


def prefixing():
    class Saving(stock.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            super().set_up_planner({"old": state_dict}, storage_meta, is_coordinator)

    class Loading(stock.DefaultLoadPlanner):
        def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
            super().set_up_planner({"old": state_dict}, metadata, is_coordinator)

    return Saving(), Loading()


def transforming():
    """Half precision in a buffer that is reused, and values in a format of its own."""

    class Saving(stock.DefaultSavePlanner):
        scratch = torch.empty(100, dtype=torch.half)

        def transform_object(self, item, thing):
            if item.tensor_data is None:
                return io.BytesIO(str(thing).encode())
            return self.scratch[: thing.numel()].view(thing.shape).copy_(-thing)

    class Loading(stock.DefaultLoadPlanner):
        def load_bytes(self, item, value):
            self.original_state_dict[item.dest_index.fqn] = int(value.read())

        def resolve_tensor(self, item):
            return torch.empty(item.lengths)

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(-tensor)

    return Saving(), Loading()


@pytest.mark.parametrize("planners", [prefixing, transforming])
@pytest.mark.parametrize(
    ("saver", "loader"), [("ours", "ours"), ("ours", "stock"), ("stock", "ours")]
)
def test_hooks_run_and_the_result_reshards(ranks, path, planners, saver, loader):
    def module(name):
        return dist_cp if name == "ours" else stock

    def load(rank):
        loaded = state(0)
        module(loader).load(loaded, checkpoint_id=path, planner=planners()[1])
        return gathered(loaded)

    ranks.run(
        3, lambda _: module(saver).save(state(), checkpoint_id=path, planner=planners()[0]) and None
    )
    assert bool(list(path.glob("manifest.*"))) == (saver == "ours")
    assert ranks.run(2, load) == [EXPECTED] * 2


def test_what_a_planner_saved_keeps_its_tree_and_its_dtype(ranks, path):
    ranks.run(
        3, lambda _: dist_cp.save(state(), checkpoint_id=path, planner=prefixing()[0]) and None
    )
    assert gathered(shardkeep.load(path)["old"]) == EXPECTED

    def load_natively(rank):
        return gathered(shardkeep.load(path, {"old": None})["old"])

    assert ranks.run(3, load_natively) == [EXPECTED] * 3
    dist_cp.save({"w": ramp(2), "step": 1}, checkpoint_id=path, planner=transforming()[0])
    assert_same(shardkeep.load(path, select="w"), {"w": -ramp(2).half()})
    with pytest.raises(UnsupportedError, match="a planner of your own") as caught:
        shardkeep.load(path)
    assert caught.value.key == "step"


def test_hooks_load_from_private_directories(ranks, hosts):
    def work(rank):
        saving, loading = prefixing()
        dist_cp.save(state(), checkpoint_id="ckpt", planner=saving)
        dist_cp.load(loaded := state(0), checkpoint_id="ckpt", planner=loading)
        return gathered(loaded)

    assert ranks.run(2, work, hosts) == [EXPECTED] * 2


@pytest.mark.parametrize(
    ("lost", "complaint"), [("model.w", "[3:5, 0:3]"), ("step", "no rank writes")]
)
def test_a_planner_that_loses_data_fails_the_save(ranks, path, lost, complaint):
    class Losing(stock.DefaultSavePlanner):
        def finish_plan(self, plan):
            is_lost = lambda item: item.index.fqn == lost and (lost == "step" or dist.get_rank())  # noqa: E731
            return dataclasses.replace(plan, items=[i for i in plan.items if not is_lost(i)])

    shardkeep.save(path, {"step": 1})
    ranks.fail(
        2,
        lambda _: dist_cp.save(state(), checkpoint_id=path, planner=Losing()),
        complaint,
        kind=MismatchError,
        key=lost,
    )
    assert shardkeep.load(path) == {"step": 1}


def test_a_hook_that_raises_fails_every_rank(ranks, path):
    class Failing(stock.DefaultSavePlanner):
        def create_global_plan(self, plans):
            raise ValueError("no plan today")

    ranks.fail(
        2,
        lambda _: dist_cp.save(state(), checkpoint_id=path, planner=Failing()),
        "planner failed on rank 0",
        "no plan today",
    )


def test_a_planner_that_adds_to_the_index_goes_to_stock(path):
    class Noting(stock.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            return plans, dataclasses.replace(metadata, planner_data={"note": 3})

    with pytest.warns(UserWarning, match="stock DCP does this save.*Noting adds to the index"):
        dist_cp.save({"w": ramp(2)}, checkpoint_id=path, planner=Noting())
    assert stock.FileSystemReader(path).read_metadata().planner_data == {"note": 3}
    assert_same(shardkeep.load(path), {"w": ramp(2)})


def test_planners_that_do_not_flatten(path):
    saving = stock.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    loading = stock.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    dist_cp.save({"w": ramp(2), "rest": {"a": 1}}, checkpoint_id=path, planner=saving)
    dist_cp.load(loaded := {"w": torch.zeros(2), "rest": {}}, checkpoint_id=path, planner=loading)
    assert (loaded["w"].tolist(), loaded["rest"]) == ([0, 1], {"a": 1})


def test_a_planner_that_renames_flat_keys_beside_a_plain_dict(path):
    class Renaming(stock.DefaultLoadPlanner):
        def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
            super().set_up_planner(state_dict, metadata, is_coordinator)
            assert metadata.storage_meta.checkpoint_id == path
            self.state_dict["old"] = self.state_dict.pop("new")

    dist_cp.save({"old": ramp(2), "config": {"a": 1}}, checkpoint_id=path)
    loaded = {"new": torch.zeros(2), "config": {"a": 0}}
    dist_cp.load(loaded, checkpoint_id=path, planner=Renaming(allow_partial_load=True))
    assert (loaded["new"].tolist(), loaded["config"]) == ([0, 1], {"a": 1})


@needs_torch("2.9")
def test_without_collectives_hooks_keep_each_ranks_own(ranks, path):
    def work(rank):
        saving, loading = prefixing()
        own = {"rng": torch.tensor([rank]), "seen": rank}
        dist_cp.save(state() | own, checkpoint_id=path, planner=saving, use_collectives=False)
        loaded = state(0) | {"rng": torch.tensor([-1]), "seen": -1}
        dist_cp.load(loaded, checkpoint_id=path, planner=loading)
        return gathered(loaded), loaded["rng"].item(), loaded["seen"]

    assert ranks.warn(2, work, "'old.rng'") == [(EXPECTED, rank, rank) for rank in range(2)]
