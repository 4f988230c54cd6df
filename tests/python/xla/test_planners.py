"""shardkeep.xla's planners, run by stock dcp.save and dcp.load."""

import pytest
import torch
import torch.distributed.checkpoint as stock
from spmd import holds, place

import shardkeep.dcp
from shardkeep.xla import SPMDLoadPlanner, SPMDSavePlanner
from support.tools import SENTINEL, ramp

TWICE_ON_EACH_HOST = (4, 2), (None, "y")
WEIGHTS = {"a": ramp(5, 7), "b": ramp(2, 2), "bias": ramp(3), "scalar": ramp(), "empty": ramp(0, 2)}
GROUPS = [{"lr": 0.5, "params": [0, 1]}]


def state(layout, fill=None):
    model = {}
    for name, whole in WEIGHTS.items():
        tensor = whole if fill is None else torch.full_like(whole, fill)
        model[name] = place(tensor, *layout) if name in ("a", "b") else place(tensor)
    model["on_cpu"] = torch.full((2,), fill or 4.0)
    return {
        "model": model,
        "optim": {"groups": GROUPS if fill is None else [{"lr": 0, "params": []}]},
    }


def assert_loads(dcp, planner, path):
    target = state(((2, 4), ("x", "y")), SENTINEL)
    dcp.load(target, storage_reader=stock.FileSystemReader(path), planner=planner)
    assert [
        name for name, whole in WEIGHTS.items() if not holds(target["model"][name], whole)
    ] == []
    assert target["model"]["on_cpu"].tolist() == [4, 4]
    assert target["optim"] == {"groups": GROUPS}


def stock_xla():
    import torch_xla.experimental.distributed_checkpoint as module

    return module


@pytest.mark.parametrize("layout", [TWICE_ON_EACH_HOST, ((8,), ("x", None))])
@pytest.mark.parametrize("threads", [1, 3])
def test_stock_save_keeps_every_shard_and_uses_both_hosts(ranks, path, layout, threads):
    def work(rank):
        writer = stock.FileSystemWriter(path, thread_count=threads)
        stock.save(state(layout), storage_writer=writer, planner=SPMDSavePlanner())
        assert_loads(stock, SPMDLoadPlanner(), path)
        assert_loads(stock, stock_xla().SPMDLoadPlanner(), path)

    ranks.run(2, work)
    metadata = stock.FileSystemReader(path).read_metadata()
    chunks = metadata.state_dict_metadata["model.a"].chunks
    assert sum(chunk.sizes.numel() for chunk in chunks) == 35
    files = [
        place.relative_path for i, place in metadata.storage_data.items() if i.fqn == "model.a"
    ]
    assert {file[:3] for file in files} == {"__0", "__1"}


def test_with_the_stand_in_they_are_configuration(ranks, path):
    def work(rank):
        shardkeep.dcp.save(state(TWICE_ON_EACH_HOST), checkpoint_id=path, planner=SPMDSavePlanner())
        assert_loads(shardkeep.dcp, SPMDLoadPlanner(), path)
        assert_loads(stock, SPMDLoadPlanner(), path)

    ranks.run(2, work)
    assert len(list(path.glob("manifest.*"))) == 1


def test_the_load_planner_reads_what_dcps_own_planner_wrote(ranks, path):
    model = WEIGHTS | {"on_cpu": torch.full((2,), 4.0)}
    stock.save({"model": model, "optim": {"groups": GROUPS}}, checkpoint_id=path)
    ranks.run(2, lambda _: assert_loads(stock, SPMDLoadPlanner(), path))


def test_the_load_planner_refuses_a_checkpoint_with_a_gap(path):
    class Dropping(SPMDSavePlanner):
        def create_global_plan(self, all_plans):
            plans, metadata = super().create_global_plan(all_plans)
            del metadata.state_dict_metadata["w"].chunks[1]
            return plans, metadata

    halves = shardkeep.Sharded((4,), [((0,), ramp(2)), ((2,), ramp(2))])
    stock.save({"w": halves}, checkpoint_id=path, planner=Dropping())
    with pytest.raises(stock.CheckpointException, match=r"\[2:4\]") as caught:
        stock.load({"w": torch.zeros(4)}, checkpoint_id=path, planner=SPMDLoadPlanner())
    ((cause, _),) = caught.value.failures.values()
    assert (type(cause), cause.key) == (shardkeep.DamagedError, "w")


def test_the_gaps_that_torch_xlas_own_planner_leaves_are_named(ranks, path):
    def save(rank):
        import torch_xla.distributed.spmd as xs

        # Each host holds one row twice, and shares the two middle rows with the other.
        mesh = xs.Mesh([0, 1, 2, 4, 3, 5, 6, 7], (4, 2), ("x", "y"))
        xs.mark_sharding(weight := ramp(4, 3).to("xla"), mesh, ("x", None))
        stock.save({"w": weight}, checkpoint_id=path, planner=stock_xla().SPMDSavePlanner())

    ranks.run(2, save)
    with pytest.raises(shardkeep.DamagedError, match=r"\[0:1, 0:3\] of 'w', \[3:4, 0:3\] of 'w'"):
        shardkeep.load(path)


def test_subclasses_of_either_load_planner_read_plain_containers(ranks, path):
    def work(rank):
        shardkeep.save(path, state(TWICE_ON_EACH_HOST))
        assert_loads(shardkeep.dcp, type("Own", (stock_xla().SPMDLoadPlanner,), {})(), path)
        groups = [{"lr": 0, "params": []}]
        planner = type("Own", (stock.DefaultLoadPlanner,), {})()
        shardkeep.dcp.load({"optim": {"groups": groups}}, checkpoint_id=path, planner=planner)
        assert groups == GROUPS

    ranks.run(2, work)
