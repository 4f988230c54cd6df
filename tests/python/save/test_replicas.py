"""State that is, or ought not to be, different on each rank."""

import random

import numpy as np
import torch
from torch.distributed._tensor import Shard

import shardkeep
import shardkeep.dcp
from shardkeep import MismatchError, PerRank, Sharded
from support.ranks import Ranks
from support.tools import SENTINEL, distribute, ramp

LARGE = 300_000  # float32 elements, above the 1 MiB that counts as small


def test_small_tensors_that_differ_go_back_to_their_rank(ranks, path):
    def save(rank):
        shardkeep.save(
            path, {"mean": ramp(3, start=rank // 2), "same": ramp(3), "tags": {"a", "b"}}
        )

    def load(rank):
        return shardkeep.load(path, {"mean": torch.zeros(3), "same": torch.zeros(3)})["mean"][0]

    ranks.warn(3, save, "under 'mean';")
    assert ranks.run(3, load) == [0, 0, 1]
    assert ranks.warn(4, load, "'mean'", "lowest rank") == [0, 0, 0, 0]


def test_large_weights_that_collide_by_name(ranks, path):
    def experts(rank):
        return {"experts": {"0": torch.full((LARGE,), float(rank))}}

    def reload(rank):
        state = experts(9)
        shardkeep.dcp.load(state, checkpoint_id=path)
        return state["experts"]["0"].unique().tolist()

    ranks.warn(2, lambda rank: shardkeep.save(path, experts(rank)), "'experts.0'", "PerRank")
    assert ranks.run(2, reload) == [[0], [1]]
    ranks.run(
        2, lambda rank: shardkeep.save(path, {"experts": PerRank(experts(rank + 5)["experts"])})
    )
    assert ranks.run(2, reload) == [[5], [6]]


def stage_state(stage, fill):
    groups = [{"lr": fill * (stage + 1), "params": [f"layer{stage}"]} for _ in range(stage + 1)]
    return {"model": {f"layer{stage}": ramp(2) * fill + stage}, "optimizer": {"groups": groups}}


def test_pipeline_stages_get_their_own_keys_and_learning_rates(ranks, path):
    def load(rank):
        state = shardkeep.load(path, stage_state(rank, SENTINEL))
        torch.testing.assert_close(state["model"], stage_state(rank, 0.5)["model"])
        return state["optimizer"]

    ranks.warn(
        2, lambda rank: shardkeep.save(path, stage_state(rank, 0.5)), "optimizer.groups.0.lr"
    )
    assert ranks.run(2, load) == [stage_state(rank, 0.5)["optimizer"] for rank in range(2)]


def test_stages_that_have_moved_are_handed_every_stage(ranks, path):
    def save(rank):
        shardkeep.save(path, {"model": {rank: ramp(2)}, "moments": {rank: ramp(2)}})

    def load(rank, stage):
        return list(
            shardkeep.load(path, {"model": {stage: torch.zeros(2)}, "moments": {}})["moments"]
        )

    ranks.run(2, save)
    assert ranks.run(2, lambda rank: load(rank, rank)) == [[0], [1]]
    assert ranks.run(2, lambda rank: load(rank, 1 - rank)) == [[0, 1], [0, 1]]
    everything = ranks.run(2, lambda _: list(shardkeep.load(path, {"model": None})["model"]))
    assert everything == [[0, 1], [0, 1]]


def test_a_key_that_is_a_tensor_on_one_rank_and_none_on_another(ranks, path):
    ranks.warn(2, lambda rank: shardkeep.save(path, {"x": [None, np.arange(2)][rank]}), "'x'")
    first, second = ranks.run(2, lambda _: shardkeep.load(path)["x"])
    assert first is None
    assert second.tolist() == [0, 1]


def test_random_states_give_the_same_next_draws_in_new_processes(ranks, path):
    def states():
        return {
            "torch": torch.get_rng_state(),
            "np": np.random.get_state(),
            "py": random.getstate(),
        }

    def draw():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def save(rank):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(rank)
        shardkeep.save(path, {"rng": states()})
        return draw()

    def load(rank):
        loaded = shardkeep.load(path, {"rng": states()})["rng"]
        torch.set_rng_state(loaded["torch"])
        np.random.set_state(loaded["np"])
        random.setstate(loaded["py"])
        return draw()

    draws = ranks.warn(3, save, "'rng.torch'", "'rng.np.1'", "'rng.py'")
    assert len(set(draws)) == 3
    restarted = Ranks()
    try:
        assert restarted.run(3, load) == draws
    finally:
        restarted.close()


def test_per_rank_state_needs_a_policy_at_another_world_size(ranks, path):
    def save(rank):
        cursor = PerRank({"position": 10 * rank, "seen": ramp(rank + 1)})
        shardkeep.save(path, {"w": distribute(ramp(7), (3,), Shard(0)), "cursor": cursor})

    def load(size, **options):
        state = {"w": distribute(torch.zeros(7), (size,), Shard(0)), "cursor": PerRank(None)}
        cursor = state["cursor"]
        shardkeep.load(path, state, **options)
        assert torch.equal(state["w"].full_tensor(), ramp(7))
        return cursor.value

    ranks.run(3, save)
    cursors_by_rank = ranks.run(3, lambda _: load(3))
    assert [(c["position"], len(c["seen"])) for c in cursors_by_rank] == [(0, 1), (10, 2), (20, 3)]
    for size in (2, 4):
        ranks.fail(
            size,
            lambda _, n=size: load(n),
            'per_rank="skip"',
            'per_rank="all"',
            kind=MismatchError,
            key="cursor",
        )
        assert ranks.run(size, lambda _, n=size: load(n, per_rank="skip")) == [None] * size
        for cursors in ranks.run(size, lambda _, n=size: load(n, per_rank="all")):
            assert [cursor["position"] for cursor in cursors] == [0, 10, 20]
    assert list(shardkeep.load(path, per_rank="skip")) == ["w"]


def test_per_rank_state_comes_back_wrapped(path):
    shardkeep.save(path, {"cursor": PerRank(5)})
    assert shardkeep.load(path) == {"cursor": PerRank(5)}
    assert shardkeep.load(path, {"cursor": 0}) == {"cursor": 5}


def test_a_tie_on_only_some_ranks_is_not_kept(ranks, path):
    def save(rank):
        first = np.full(2, 1.0)
        second = first if rank == 0 else np.full(2, 2.0)
        halves = {"a": first, "b": second}
        shardkeep.save(path, {k: Sharded((4,), [((2 * rank,), v)]) for k, v in halves.items()})

    ranks.run(2, save)
    loaded = shardkeep.load(path)
    assert (loaded["a"].tolist(), loaded["b"].tolist()) == ([1, 1, 1, 1], [1, 1, 2, 2])


def test_a_tie_is_kept_when_a_rank_holds_none_of_it(ranks, path):
    def save(rank):
        weight = distribute(ramp(2, 3), (3,), Shard(0))
        shardkeep.save(path, {"a": weight, "b": weight.detach()})

    ranks.run(3, save)
    loaded = shardkeep.load(path)
    assert loaded["a"] is loaded["b"]


def test_moved_stages_are_told_that_their_optimizers_have_not_moved(ranks, path):
    def state(stage):
        return {"model": {stage: ramp(2)}, "optimizer": PerRank(stage)}

    ranks.run(2, lambda rank: shardkeep.save(path, state(rank)))
    ranks.run(2, lambda rank: shardkeep.load(path, state(rank)))
    ranks.warn(2, lambda rank: shardkeep.load(path, state(1 - rank)), "'optimizer'", "rank number")
