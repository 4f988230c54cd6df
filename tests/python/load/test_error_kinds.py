"""Every public kind of error: its class, key, rank and path on all ranks, and that it pickles."""

import dataclasses
import os
import pickle

import numpy as np
import pytest
import torch.distributed as dist

import shardkeep
from shardkeep import CheckpointError, Sharded
from support.ranks import assert_failed
from support.tools import flip_a_bit, full_disk

HALF = 100_000
KINDS = [
    shardkeep.NotFoundError,
    shardkeep.DamagedError,
    shardkeep.MismatchError,
    shardkeep.TimedOutError,
    shardkeep.StorageError,
    shardkeep.ConflictError,
    shardkeep.UntrustedError,
    shardkeep.UnsupportedError,
    shardkeep.UsageError,
]


def halves(rank):
    return {"model": {"w": Sharded((2 * HALF,), [((rank * HALF,), np.full(HALF, rank))])}}


def described(error):
    return type(error), error.key, error.rank, error.path


def failure_of(ranks, work, kind, **attributes):
    """The error of rank 0. Both ranks must raise just this class, with equal attributes."""
    first, second = ranks.attempt(2, work)
    for outcome in (first, second):
        assert_failed(outcome, kind=kind, **attributes)
    assert type(first.raised) is kind
    assert described(first.raised) == described(second.raised)
    return first.raised


@pytest.fixture
def second_file(ranks, path):
    """The data file of rank 1, in a checkpoint of `halves`."""
    ranks.run(2, lambda rank: shardkeep.save(path, halves(rank)))
    return max(path.glob("data.*/*"))


def test_not_found(ranks, path):
    def work(rank):
        shardkeep.load(path)

    failure_of(ranks, work, shardkeep.NotFoundError, key=None, rank=None, path=str(path))


def truncate(file):
    os.truncate(file, 5)


@pytest.mark.parametrize("harm", [flip_a_bit, truncate, os.unlink])
def test_damaged(ranks, path, second_file, harm):
    def work(rank):
        shardkeep.load(path, halves(rank))

    harm(second_file)
    failure_of(ranks, work, shardkeep.DamagedError, key="model.w", rank=1, path=str(second_file))


def test_a_lost_manifest_is_damage_and_no_reason_to_start_afresh(ranks, path, second_file):
    def work(rank):
        shardkeep.load(path, halves(rank))

    (manifest,) = path.glob("manifest.*")
    manifest.unlink()
    failure_of(ranks, work, shardkeep.DamagedError, key=None, rank=None, path=str(manifest))


def test_a_file_that_goes_after_the_checkpoint_was_opened_is_damage(path, second_file):
    opened = shardkeep.open(path)
    second_file.unlink()
    with pytest.raises(shardkeep.DamagedError) as raised:
        opened["model.w"][...]
    assert (raised.value.key, raised.value.path) == ("model.w", str(second_file))


def test_mismatch(ranks, path):
    def work(rank):
        shardkeep.load(path, {"model": {"w": np.zeros(2 + rank)}})

    shardkeep.save(path, {"model": {"w": np.ones(2)}})
    failure_of(ranks, work, shardkeep.MismatchError, key="model.w", rank=None, path=str(path))


class Stalls:
    """Its state_dict returns only once the other rank has left the call."""

    def state_dict(self):
        dist.barrier()
        return {}

    def load_state_dict(self, state):
        raise AssertionError("the load has failed by now")


def test_timed_out(ranks, path):
    def work(rank):
        dist.barrier()
        try:
            shardkeep.load(path, {"late": Stalls() if rank == 1 else {}}, timeout=3)
        finally:
            if rank == 0:
                dist.barrier()

    shardkeep.save(path, {"late": {}})
    failure_of(ranks, work, shardkeep.TimedOutError, key=None, rank=1, path=str(path))


def test_storage(ranks, path):
    def work(rank):
        with full_disk(rank == 1):
            shardkeep.save(path, halves(rank))

    error = failure_of(ranks, work, shardkeep.StorageError, key=None, rank=1)
    assert error.path.startswith(str(path))


def test_conflict(ranks, path):
    def work(rank):
        shardkeep.load(path)

    shardkeep.save(path, {"step": 1})
    (path / "model.safetensors").write_bytes(b"")
    failure_of(ranks, work, shardkeep.ConflictError, key=None, rank=None, path=str(path))


@dataclasses.dataclass
class Config:
    width: int


def test_untrusted(ranks, path):
    def work(rank):
        shardkeep.load(path, {"config": Config(0) if rank == 0 else None})

    with pytest.warns(UserWarning, match="Config"):
        shardkeep.save(path, {"config": Config(3)})
    failure_of(ranks, work, shardkeep.UntrustedError, key="config", rank=1, path=str(path))


def test_unsupported(ranks, path):
    def work(rank):
        shardkeep.save(path, {"data": {"batches": (n for n in [1]) if rank == 1 else [1]}})

    failure_of(ranks, work, shardkeep.UnsupportedError, key="data.batches", rank=1, path=str(path))


def test_usage(ranks, path):
    def work(rank):
        shardkeep.load(path, per_rank="first" if rank == 1 else None)

    shardkeep.save(path, {"step": 1})
    failure_of(ranks, work, shardkeep.UsageError, key=None, rank=1, path=str(path))


class Refuses:
    def __init__(self, refuses):
        self.refuses = refuses

    def state_dict(self):
        return {"step": 0}

    def load_state_dict(self, state):
        if self.refuses:
            raise ZeroDivisionError


def test_an_exception_of_the_callers_is_the_base_class_and_its_cause(ranks, path):
    def work(rank):
        with pytest.raises(CheckpointError) as raised:
            shardkeep.load(path, {"trainer": Refuses(rank == 1)})
        assert isinstance(raised.value.__cause__, ZeroDivisionError) == (rank == 1)
        raise raised.value

    shardkeep.save(path, {"trainer": {"step": 1}})
    failure_of(ranks, work, CheckpointError, key="trainer", rank=1, path=str(path))


def test_these_are_all_the_public_kinds():
    public = [getattr(shardkeep, name) for name in shardkeep.__all__]
    errors = {one for one in public if isinstance(one, type) and issubclass(one, Exception)}
    assert errors == {CheckpointError, *KINDS}
    assert all(issubclass(kind, CheckpointError) for kind in KINDS)


@pytest.mark.parametrize("kind", [CheckpointError, *KINDS])
def test_each_kind_pickles_with_its_attributes(kind):
    error = kind("why", key="model.w", rank=3, path="/ckpt")
    copy = pickle.loads(pickle.dumps(error))
    assert (*described(copy), str(copy)) == (kind, "model.w", 3, "/ckpt", "why")


def test_an_unknown_key_of_an_open_checkpoint_pickles_too(path):
    shardkeep.save(path, {"step": 1})
    with pytest.raises(KeyError) as raised:
        shardkeep.open(path)["steps"]
    copy = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(copy, shardkeep.MismatchError)
    assert (copy.key, copy.path, str(copy)) == ("steps", str(path), str(raised.value))
