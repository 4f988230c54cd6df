"""Shards that are tensor subclasses are stored as they are, and cut when they are loaded."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from torch.distributed.device_mesh import init_device_mesh

import shardkeep
import shardkeep.dcp as dist_cp
from shardkeep import (
    DamagedError,
    MismatchError,
    Sharded,
    UnsupportedError,
    UntrustedError,
)
from support.scaled import Scaled
from support.tools import (
    DTensor,
    Shard,
    assert_same,
    flip_a_bit,
    installed,
    needs_torch,
    python,
    ramp,
)

pytestmark = pytest.mark.every_torch

SAVERS = {
    "native": shardkeep.save,
    "stand-in": lambda path, state: dist_cp.save(state, checkpoint_id=path),
    "stock": lambda path, state: stock.save(state, checkpoint_id=path),
}


def shard_of(values, scale):
    size = dist.get_world_size()
    local = Scaled.of(values.chunk(size)[dist.get_rank()], scale)
    mesh = init_device_mesh("cpu", (size,))
    return local, DTensor.from_local(local, mesh, [Shard(0)], run_check=False)


def save_on_two_ranks(ranks, path, saver="native"):
    """Each rank has a scale of its own. Returns their parts."""

    def save(rank):
        local, tensor = shard_of(ramp(4, 2), 2.0 ** (rank - 2))
        SAVERS[saver](path, {"w": tensor, "plain": ramp(2)})
        return local.parts()

    return ranks.run(2, save)


def load_parts(path):
    def work(rank):
        local, tensor = shard_of(torch.zeros(4, 2), 3.0)
        shardkeep.load(path, {"w": tensor, "plain": torch.zeros(2)})
        return local.parts()

    return work


@pytest.mark.parametrize("saver", SAVERS)
def test_payload_and_scale_are_exact_within_a_dtensor(ranks, path, saver):
    saved = save_on_two_ranks(ranks, path, saver)
    assert ranks.run(2, load_parts(path)) == saved
    rows = [([row], scale) for payload, scale in saved for row in payload]
    assert ranks.run(4, load_parts(path)) == rows


def test_they_are_exact_after_a_background_save(ranks, path):
    def save(rank):
        local, tensor = shard_of(ramp(4, 2), 0.25)
        state = {"w": tensor, "plain": ramp(2)}
        with installed():
            stock.async_save(state, checkpoint_id=path, process_group=dist.new_group()).result()
        return local.parts()

    assert ranks.run(2, save) == ranks.run(2, load_parts(path))


def test_shards_with_different_scales_are_not_joined(ranks, path):
    save_on_two_ranks(ranks, path)
    state = {"plain": torch.zeros(2), "w": Scaled.of(torch.zeros(4, 2), 3.0)}
    with pytest.raises(MismatchError, match=r"Scaled cannot be cut.*own scale") as caught:
        shardkeep.load(path, state)
    assert caught.value.key == "w"
    assert (state["plain"].tolist(), state["w"].parts()) == ([0, 0], ([[0, 0]] * 4, 3))


def test_a_change_of_class_is_a_cast(ranks, path):
    save_on_two_ranks(ranks, path)
    state = {"w": torch.zeros(4, 2), "plain": Scaled.of(torch.zeros(2), 0.5)}
    with pytest.raises(MismatchError, match="plain tensor in the checkpoint but a Scaled here"):
        shardkeep.load(path, state, select="plain")
    with pytest.raises(MismatchError, match=r"Scaled in the checkpoint but a plain.*cast=True"):
        shardkeep.load(path, state, select="w", allow=Scaled)
    assert not state["w"].any()
    shardkeep.load(path, state, cast=True)
    assert_same([state["w"], state["plain"].values()], [ramp(4, 2), ramp(2)])
    with pytest.warns(UserWarning, match="casting 'plain' from plain tensor to Scaled, and 1 more"):
        dist_cp.load(state, checkpoint_id=path)


def test_without_a_model_the_pieces_come_back(ranks, path):
    saved = save_on_two_ranks(ranks, path)
    with pytest.raises(UntrustedError, match=r"allow=\['support\.scaled\.Scaled'\]") as caught:
        shardkeep.load(path)
    assert caught.value.key == "w"
    loaded = shardkeep.load(path, allow=Scaled)["w"]
    assert isinstance(loaded, Sharded)
    assert [(at, piece.parts()) for at, piece in loaded.pieces] == [
        ((0, 0), saved[0]),
        ((2, 0), saved[1]),
    ]
    code = """
        import sys, shardkeep
        print(shardkeep.load(sys.argv[1], select="plain")["plain"])
        try:
            shardkeep.load(sys.argv[1])
        except shardkeep.UnsupportedError as error:
            print(error)
    """
    printed = python(code, path, without=["torch"])
    assert printed.startswith("[0. 1.]")
    assert "install torch" in printed


@pytest.mark.parametrize("save", [shardkeep.save, lambda path, state: torch.save(state, path)])
def test_a_whole_one_comes_back_as_it_was(path, save):
    saved = Scaled.of(ramp(3), 0.5)
    save(path, {"w": saved})
    assert shardkeep.load(path, allow=Scaled)["w"].parts() == saved.parts()
    assert shardkeep.load(path, {"w": Scaled.of(torch.zeros(3), 3.0)})["w"].parts() == saved.parts()


@needs_torch("2.9")
def test_what_torch_trusts_loads_here_and_in_stock(ranks, path):
    save_on_two_ranks(ranks, path)
    state = {"w": torch.zeros(4, 2)}
    with torch.serialization.safe_globals([Scaled]):
        stock.load(state, checkpoint_id=path)
        assert isinstance(shardkeep.load(path)["w"], Sharded)
    assert_same(state["w"], ramp(4, 2))


def test_a_planners_hooks_get_them(ranks, path):
    class Planner(stock.DefaultLoadPlanner):
        pass

    save_on_two_ranks(ranks, path)
    with pytest.raises(UntrustedError, match=r"support\.scaled\.Scaled.*install\(allow="):
        dist_cp.load({"w": torch.zeros(4, 2)}, checkpoint_id=path, planner=Planner())
    state = {"w": Scaled.of(torch.zeros(4, 2), 1.0)}
    dist_cp.load(state, checkpoint_id=path, planner=Planner())
    assert_same(state["w"].values(), ramp(4, 2))


def test_damage_is_found_before_any_tensor_changes(path):
    shardkeep.save(path, {"plain": ramp(2), "w": Scaled.of(torch.ones(50_000), 1.0)})
    flip_a_bit(next(path.glob("data.*/*")))
    state = {"plain": torch.zeros(2), "w": Scaled.of(torch.zeros(50_000), 1.0)}
    with pytest.raises(DamagedError) as caught:
        shardkeep.load(path, state)
    assert caught.value.key == "w"
    assert not state["plain"].any()


class Forgetful(Scaled):
    def __reduce_ex__(self, protocol):
        return Forgetful, (self.payload, torch.tensor(1.0))


def test_a_class_that_pickles_only_a_part_is_refused(path):
    with pytest.raises(UnsupportedError, match="Forgetful does not come back whole") as caught:
        shardkeep.save(path, {"w": Forgetful.of(ramp(2), 0.5)})
    assert caught.value.key == "w"
