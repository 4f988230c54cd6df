"""What the stand-in for DCP unpickles, how long it waits, and where it must equal stock."""

import dataclasses
import datetime
import enum
import io
import os
import pathlib
import pickle
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardkeep
from shardkeep import (
    TimedOutError,
    UnsupportedError,
    UntrustedError,
    UsageError,
    _core,
)
from support.ranks import assert_failed
from support.tools import assert_same, bits, installed, needs_torch, ramp

pytestmark = pytest.mark.every_torch


class MakesDirectory:
    """Harmless code that shows whether it has run."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class OwnPlanner(dcp.DefaultLoadPlanner):
    def load_bytes(self, item, value):
        super().load_bytes(item, value)


class OwnReader(dcp.FileSystemReader):
    pass


LOADS = {
    "default": lambda state, path: dcp.load(state, checkpoint_id=path),
    "own planner": lambda state, path: dcp.load(state, checkpoint_id=path, planner=OwnPlanner()),
    "own reader": lambda state, path: dcp.load(state, storage_reader=OwnReader(path)),
}


@pytest.mark.filterwarnings("ignore:.*stock DCP")
@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
@pytest.mark.parametrize("leave", ["argument", "variable"])
def test_code_in_a_checkpoint_runs_only_once_it_is_allowed(path, monkeypatch, load, leave):
    marker = path.with_name("ran")
    dcp.save({"x": MakesDirectory(marker)}, checkpoint_id=path)
    refusal = r"posix\.mkdir.*install\(allow=.*SHARDKEEP_ALLOW=posix\.mkdir"
    with installed(strict=False), pytest.raises(UntrustedError, match=refusal) as caught:
        load({"x": 0}, path)
    assert isinstance(caught.value, dcp.CheckpointException)
    assert caught.value.key == "x"
    assert not marker.exists()

    if leave == "variable":
        monkeypatch.setenv("SHARDKEEP_ALLOW", "some.Other, posix.mkdir")
    with installed(strict=False, allow=[os.mkdir] * (leave == "argument")):
        load({"x": 0}, path)
    assert marker.exists()


class Phase(enum.Enum):
    WARM_UP = 1

    @staticmethod
    def prepare(path):
        os.mkdir(path)


@dataclasses.dataclass(frozen=True)
class Progress:
    step: int
    phase: Phase


@dataclasses.dataclass
class ActsWhenMade:
    path: str

    def __post_init__(self):
        os.mkdir(self.path)


class CallsADataClass(MakesDirectory):
    def __reduce__(self):
        return ActsWhenMade, (self.path,)


def test_the_programs_data_classes_and_enums_load_but_are_never_called(path):
    marker = path.with_name("ran")
    dcp.save({"a": Progress(3, Phase.WARM_UP), "b": CallsADataClass(marker)}, checkpoint_id=path)
    with installed():
        dcp.load(state := {"a": None}, checkpoint_id=path)
        with pytest.raises(UntrustedError, match="ActsWhenMade"):
            dcp.load({"b": None}, checkpoint_id=path)
    assert state == {"a": Progress(3, Phase.WARM_UP)}
    assert not marker.exists()


class WritesBytes(dcp.DefaultSavePlanner):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def resolve_data(self, item):
        return io.BytesIO(self.data)


# Each calls something with the marker's path, which follows it.
CALLS = {
    "a method of a held class": b"cbuiltins\ngetattr\n(cpathlib\nPosixPath\nVmkdir\ntR"
    b"(cpathlib\nPosixPath\n(V%s\ntRtR.",
    "a method of an enum": b"cbuiltins\ngetattr\n(ctest_dcp_settings\nPhase\nVprepare\ntR(V%s\ntR.",
    "a data class as __setstate__": b"cargparse\nNamespace\n)R}V__setstate__\n"
    b"ctest_dcp_settings\nActsWhenMade\nsbV%s\nb.",
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_class_that_is_admitted_as_data_lends_no_code(path, call):
    marker = path.with_name("ran")
    item = _core.frame_value(b"\x80\x02" + call % bytes(marker))
    dcp.save({"x": 0}, checkpoint_id=path, planner=WritesBytes(item))
    with installed(), pytest.raises(UntrustedError):
        dcp.load({"x": pathlib.Path("held")}, checkpoint_id=path)
    with pytest.raises(UntrustedError):
        shardkeep.load(path, {"x": (pathlib.Path("held"), Phase.WARM_UP)})
    assert not marker.exists()
    with installed(allow="all"):
        dcp.load({"x": None}, checkpoint_id=path)
    assert marker.exists()


def test_a_bare_pickle_runs_neither_in_a_planner_nor_as_the_index(path):
    code = pickle.dumps(MakesDirectory(marker := path.with_name("ran")), 2)
    dcp.save({"x": 0}, checkpoint_id=path, planner=WritesBytes(code))
    with installed(), pytest.raises(UnsupportedError, match=r"format of torch\.save"):
        LOADS["own planner"]({"x": 0}, path)
    (path / ".metadata").write_bytes(code)
    with installed(), pytest.raises(UntrustedError, match=r"posix\.mkdir") as caught:
        dcp.FileSystemReader(path).read_metadata()
    assert (caught.value.key, caught.value.path) == (None, str(path / ".metadata"))
    assert not marker.exists()


class Trainer:
    @dataclasses.dataclass
    class Config:
        rate: float

    class Mode(enum.Enum):
        FAST = 1

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)


class Holder:
    def __init__(self, trainer):
        self.trainer = trainer

    def state_dict(self):
        return {"w": ramp(2), "trainer": self.trainer}

    def load_state_dict(self, saved):
        self.trainer = saved["trainer"]


@pytest.mark.parametrize("load", ["default", "own planner"])
def test_nested_data_classes_and_the_objects_that_a_target_holds(path, load):
    nested = (Trainer.Config(0.5), Trainer.Mode.FAST)
    dcp.save({"nested": nested, "app": Holder(Trainer(1))}, checkpoint_id=path)
    with installed():
        LOADS[load](state := {"nested": None}, path)
        LOADS[load]({"app": (holder := Holder(Trainer(2)))}, path)
        with pytest.raises(UntrustedError, match=r"test_dcp_settings\.Trainer"):
            LOADS[load]({"app": Holder(None)}, path)
    assert state == {"nested": nested}
    assert holder.trainer.random.random() == Trainer(1).random.random()


@pytest.mark.parametrize("set_by", ["group", "install"])
def test_a_rank_that_never_calls_is_named_after_the_timeout(ranks, path, set_by):
    def work(rank):
        group = dist.new_group(timeout=datetime.timedelta(seconds=3 if set_by == "group" else 999))
        with installed(timeout=1 if set_by == "install" else None):
            if rank == 0:
                dcp.save({"w": ramp(2)}, checkpoint_id=path, process_group=group)

    waited = "3 s" if set_by == "group" else "1 s"
    assert_failed(ranks.attempt(2, work)[0], waited, kind=TimedOutError, rank=1)


@pytest.mark.long
def test_a_slow_save_that_makes_progress_outlasts_the_timeout(ranks, path):
    def state_of(rank):
        # Lazily negated tensors are staged as if from a device, here one or two at a time.
        return {f"{rank}.{n}": torch._neg_view(ramp(1 << 20)) for n in range(20 if rank else 1)}

    def work(rank):
        start, copy = time.monotonic(), torch.Tensor.copy_
        with installed(timeout=2, memory=8 << 20), pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "copy_", lambda *a, **k: time.sleep(0.25) or copy(*a, **k))
            dcp.save(state_of(rank), checkpoint_id=path)
        return time.monotonic() - start

    assert min(ranks.run(2, work)) > 2
    assert_same(shardkeep.load(path)["1.19"], -ramp(1 << 20))


@pytest.mark.parametrize("option", [{"timeout": 0}, {"memory": "1GB"}, {"allow": [3]}])
def test_a_mistaken_option_installs_nothing(option):
    stocks = dcp.save
    with pytest.raises(UsageError, match=f"{next(iter(option))}="):
        shardkeep.install(**option)
    assert dcp.save is stocks


@pytest.mark.filterwarnings("ignore:.*[Cc]asting")
@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "int8", "bool", "complex64"]
)
def test_casts_equal_stocks(path, dtype):
    dcp.save({"w": torch.tensor([1.3, -0.5, 100.0, 465.0, -600.0, 7e4])}, checkpoint_id=path)
    stocks, ours = ({"w": torch.zeros(6).to(getattr(torch, dtype))} for _ in range(2))
    dcp.load(stocks, checkpoint_id=path)
    with installed(strict=False):
        dcp.load(ours, checkpoint_id=path)
    assert bits(ours["w"]) == bits(stocks["w"])


def test_storage_meta_equals_stocks(tmp_path):
    class Watching(dcp.DefaultLoadPlanner):
        def set_up_planner(self, state, metadata, is_coordinator):
            self.seen = metadata.storage_meta
            super().set_up_planner(state, metadata, is_coordinator)

    def round_trip(path):
        writer, reader = dcp.FileSystemWriter(path), dcp.FileSystemReader(path)
        returned = dcp.save({"w": ramp(2)}, storage_writer=writer).storage_meta
        dcp.load({"w": ramp(2)}, storage_reader=reader, planner=(planner := Watching()))
        stored = dcp.FileSystemReader(path).read_metadata().storage_meta
        return [
            (meta.checkpoint_id == path, meta.save_id == writer.save_id, bool(meta.load_id))
            for meta in (stored, planner.seen, returned)
            if meta is not None  # torch 2.9 returns none
        ]

    stocks = round_trip(tmp_path / "stock")
    with installed():
        assert round_trip(tmp_path / "ours")[: max(len(stocks), 2)] == stocks


@needs_torch("2.9")
def test_load_state_dict_gets_new_lists_as_from_stock(path):
    class Queue:
        def __init__(self, start):
            self.items = [ramp(2, start=start), ramp(1, start=start)]

        def state_dict(self):
            return {"items": self.items}

        def load_state_dict(self, saved):
            self.items.clear()
            self.items.extend(saved["items"])

    with installed():
        dcp.save({"queue": Queue(7)}, checkpoint_id=path)
        dcp.load({"queue": (queue := Queue(0))}, checkpoint_id=path)
    assert_same(queue.items, Queue(7).items)
