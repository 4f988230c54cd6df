"""An error of the stand-in has shardkeep's kind and attributes, and is also torch's."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as stock

import shardkeep
import shardkeep.dcp as dcp
from support.tools import flip_a_bit, installed, python, ramp

pytestmark = pytest.mark.every_torch


class OwnReader(stock.FileSystemReader):
    """A load with this reader is left to stock."""


class Unlisted:
    """No load allows this class unless it is told to."""


def damage_and_load(path):
    flip_a_bit(next(path.glob("data.*/*")))
    dcp.load({"w": torch.zeros(10_000)}, checkpoint_id=path)


def save_strictly_with_an_unknown_writer(path):
    with installed(strict=True):
        dcp.save({"w": ramp(1)}, type("Own", (stock.FileSystemWriter,), {})(path))


# Each makes a call fail, on a checkpoint that holds "w" and "object". Then come its kind and key.
FAILURES = {
    "not found": (
        lambda path: dcp.load({"w": ramp(1)}, checkpoint_id=path / "absent"),
        shardkeep.NotFoundError,
        None,
    ),
    "damaged": (damage_and_load, shardkeep.DamagedError, "w"),
    "mismatch": (
        lambda path: dcp.load({"w": torch.zeros(3)}, checkpoint_id=path),
        shardkeep.MismatchError,
        "w",
    ),
    "conflict": (
        lambda path: dcp.save({"w": ramp(1)}, stock.FileSystemWriter(path, overwrite=False)),
        shardkeep.ConflictError,
        None,
    ),
    "untrusted": (
        lambda path: dcp.load({"object": None}, checkpoint_id=path),
        shardkeep.UntrustedError,
        "object",
    ),
    "unsupported": (save_strictly_with_an_unknown_writer, shardkeep.UnsupportedError, None),
    "usage": (
        lambda path: dcp.save({"m": torch.empty(1, device="meta")}, checkpoint_id=path),
        shardkeep.UsageError,
        "m",
    ),
}


def failure_of(call, path):
    dcp.save({"w": ramp(10_000), "object": Unlisted()}, checkpoint_id=path)
    with pytest.raises(stock.CheckpointException) as caught:
        call(path)
    return caught.value


def facts_of(error):
    failures = {rank: (type(cause), str(cause)) for rank, (cause, _) in error.failures.items()}
    return type(error), str(error), error.key, error.rank, error.path, failures


@pytest.mark.parametrize(("call", "kind", "key"), FAILURES.values(), ids=FAILURES)
def test_each_kind_is_caught_as_itself_and_as_torchs_and_can_be_copied(path, call, kind, key):
    error = failure_of(call, path)
    for base in (kind, dcp.CheckpointError, shardkeep.CheckpointError, Exception):
        assert isinstance(error, base)
    assert error.key == key
    ((cause, _),) = error.failures.values()
    assert (type(cause), str(cause), cause.key) == (kind, str(error), key)
    assert facts_of(pickle.loads(pickle.dumps(error))) == facts_of(error)
    assert facts_of(copy.copy(error)) == facts_of(error)


def test_a_process_that_has_never_raised_the_kind_can_unpickle_it(path):
    error = failure_of(FAILURES["mismatch"][0], path)
    code = """
        import pickle, sys, shardkeep
        error = pickle.loads(bytes.fromhex(sys.argv[1]))
        print(isinstance(error, shardkeep.MismatchError), error.key, list(error.failures))
    """
    assert python(code, pickle.dumps(error).hex()) == "True w [0]\n"


def test_every_rank_names_the_one_at_fault_and_lists_itself(ranks, path):
    def work(rank):
        try:
            dcp.save({"x": (n for n in "a") if rank == 1 else 1}, checkpoint_id=path)
        except stock.CheckpointException as error:
            return error

    for rank, error in enumerate(ranks.run(2, work)):
        assert isinstance(error, shardkeep.UnsupportedError)
        assert (error.key, error.rank, error.path) == ("x", 1, str(path))
        assert list(error.failures) == [rank]
        assert "rank 1" in str(error)
        assert "generator" in str(error)


def test_a_background_saves_failure_has_its_kind_too(path):
    path.write_text("a file")
    failure = dcp.async_save({"step": 1}, checkpoint_id=path).exception()
    assert isinstance(failure, stock.CheckpointException)
    assert isinstance(failure, shardkeep.StorageError)


@pytest.mark.filterwarnings("ignore:.*stock DCP")
def test_a_refusal_within_stocks_load_keeps_its_kind(path):
    error = failure_of(lambda path: dcp.load({"object": None}, OwnReader(path)), path)
    assert isinstance(error, shardkeep.UntrustedError)
    assert (error.key, error.rank) == ("object", 0)
    assert facts_of(pickle.loads(pickle.dumps(error))) == facts_of(error)


@pytest.mark.filterwarnings("ignore:.*stock DCP")
def test_stocks_own_failure_has_no_kind_and_keeps_its_list(path):
    error = failure_of(lambda path: dcp.load({"absent": 0}, OwnReader(path)), path)
    assert type(error) is dcp.CheckpointError
    assert isinstance(error.failures[0][0], RuntimeError)
    assert "absent" in str(error)
    assert facts_of(pickle.loads(pickle.dumps(error))) == facts_of(error)


def test_the_list_of_failures_does_not_keep_the_state_alive(path):
    state = {"w": torch.zeros(3)}
    tensor = weakref.ref(state["w"])
    failures = failure_of(lambda path: dcp.load(dict(state), checkpoint_id=path), path).failures
    state.clear()
    gc.collect()
    assert (list(failures), tensor()) == ([0], None)
