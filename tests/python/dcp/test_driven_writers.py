"""A program that drives a writer by itself goes round install(), but not in silence."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardkeep
from shardkeep import ConflictError, UnsupportedError
from support.tools import assert_same, installed, ramp

pytestmark = pytest.mark.every_torch


class Overriding(dcp.FileSystemWriter):
    """A writer whose set-up never reaches torch's."""

    def set_up_storage_writer(self, is_coordinator):
        pass


class Forwarding(dcp.StorageWriter):
    """A writer that is no FileSystemWriter, and passes each call on to one."""

    def __init__(self, path):
        self.inner = dcp.FileSystemWriter(path)

    def set_up_storage_writer(self, is_coordinator):
        self.inner.set_up_storage_writer(is_coordinator)

    def prepare_local_plan(self, plan):
        return self.inner.prepare_local_plan(plan)

    def prepare_global_plan(self, plans):
        return self.inner.prepare_global_plan(plans)

    def write_data(self, plan, planner):
        return self.inner.write_data(plan, planner)

    def finish(self, metadata, results):
        self.inner.finish(metadata, results)

    def reset(self, checkpoint_id=None):
        self.inner.reset(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id):
        return True


every_writer = pytest.mark.parametrize("kind", [dcp.FileSystemWriter, Overriding, Forwarding])


def drive(writer, state, *, finishes=True):
    """The steps of DCP's save, on one rank."""
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner(state, is_coordinator=True)
    writer.set_up_storage_writer(True)
    local_plan = writer.prepare_local_plan(planner.create_local_plan())
    plans, metadata = planner.create_global_plan([local_plan])
    (plan,) = writer.prepare_global_plan(plans)
    results = writer.write_data(planner.finish_plan(plan), planner).wait()
    if finishes:
        writer.finish(metadata, [results])


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [one for one in caught if str(one.message).startswith("shardkeep:")]


@every_writer
def test_it_warns_once(path, kind):
    writer = kind(path)
    with installed(strict=False):
        (warning,) = warnings_of(lambda: drive(writer, {"w": ramp(3)}))
    assert f"a {kind.__name__} that the program drives" in str(warning.message)
    assert warning.filename == __file__
    assert_same(shardkeep.load(path), {"w": ramp(3)})


@every_writer
def test_strict_refuses_it_before_anything_is_written(path, kind):
    with installed(), pytest.raises(UnsupportedError, match="strict=True") as caught:
        drive(kind(path), {"w": ramp(3)})
    assert isinstance(caught.value, dcp.CheckpointException)
    assert not path.exists()


@pytest.mark.parametrize("kind", [Overriding, Forwarding])
@pytest.mark.parametrize("verb", ["save", "async_save"])
def test_a_save_that_is_left_to_stock_gets_no_such_warning(path, kind, verb):
    def save():
        result = getattr(dcp, verb)({"w": ramp(3)}, storage_writer=kind(path))
        return result.result() if verb == "async_save" else result

    with installed(strict=False):
        messages = [str(one.message) for one in warnings_of(save)]
        assert messages
        assert all(message.endswith(f"its {kind.__name__}") for message in messages)
        assert len(warnings_of(lambda: drive(kind(path), {"w": ramp(3)}))) == 1


def test_uninstall_ends_it(path):
    with installed():
        writer = dcp.FileSystemWriter(path)
        held = writer.set_up_storage_writer
    assert warnings_of(lambda: (held(True), drive(writer, {"w": ramp(3)}))) == []
    assert "__getattribute__" not in vars(dcp.StorageWriter)


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
@pytest.mark.parametrize("finishes", [False, True])
def test_over_a_checkpoint_of_ours_it_loads_only_if_it_finished(path, finishes):
    state = {"w": torch.zeros(3)}
    with installed(strict=False):
        dcp.save({"w": ramp(3)}, checkpoint_id=path)
        with pytest.warns(UserWarning, match="drives"):
            drive(dcp.FileSystemWriter(path), {"w": ramp(3, start=7)}, finishes=finishes)
        caught = warnings_of(lambda: dcp.load(state, checkpoint_id=path))
    assert_same(state, {"w": ramp(3, start=7 if finishes else 0)})
    assert ["two checkpoints" in str(one.message) for one in caught] == [True] * finishes
    if finishes:
        with pytest.raises(ConflictError):
            shardkeep.load(path)
