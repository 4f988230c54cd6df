"""A long call shows how far it has come, and its report says where the time went."""

import os
import pty
import subprocess
import sys
import time

import pytest
import torch

import shardkeep
from shardkeep import CheckpointError, Manager, UsageError
from shardkeep._adapters.torch import device
from support.tools import files_in, ramp

STATE = {"w": ramp(1 << 20)}


def test_a_callback_sees_the_bytes_rise_to_their_total(path, monkeypatch):
    monkeypatch.setattr(device, "finish_copies", lambda _: time.sleep(0.08))
    state = {str(n): torch._neg_view(ramp(1 << 18)) for n in range(8)}
    for call, phase in ((shardkeep.save, "writing data"), (shardkeep.load, "reading data")):
        seen = []
        call(path, state, memory=4 << 20, progress=seen.append)
        moving = [one for one in seen if one.phase == phase and one.total]
        assert [one.done for one in moving] == sorted(one.done for one in moving)
        assert any(0 < one.done < one.total for one in moving)
        assert 8 << 20 <= moving[-1].done == moving[-1].total < 9 << 20
        assert moving[-1].seconds > 0.5


def test_background_saves_and_restores_report_too(path):
    seen = []
    shardkeep.async_save(path / "plain", STATE, progress=seen.append).result()
    with Manager(path / "run", progress=seen.append) as manager:
        manager.save(1, STATE).result()
        manager.restore()
        manager.restore(progress=False)
    ends = [one.phase for one in seen if one.done == one.total > 0]
    assert ends.count("reading data") >= 1
    assert ends[0] == "writing data"
    assert ends.count("writing data") >= 2


def test_a_callback_that_raises_cancels_the_save_on_all_ranks(ranks, path):
    def work(rank):
        shardkeep.save(path, {str(rank): ramp(9)}, progress=lambda _: 1 / (1 - rank))

    ranks.fail(2, work, "ZeroDivisionError", kind=CheckpointError, rank=1)
    assert files_in(path) == {}


def test_the_phases_of_a_report_add_up_to_its_duration(path):
    class Slow:
        def state_dict(self):
            time.sleep(0.1)
            return {"n": 1}

        def load_state_dict(self, state):
            time.sleep(0.1)

    saved, loaded = shardkeep.save(path, STATE | {"slow": Slow()}), shardkeep.LoadReport()
    shardkeep.load(path, {"w": None, "slow": Slow()}, report=loaded)
    assert saved.phases["collecting the state"] >= 0.1
    assert loaded.phases["restoring the state"] >= 0.1
    assert {"planning", "writing data", "committing"} < saved.phases.keys()
    for report in (saved, loaded):
        assert 0.1 <= sum(report.phases.values()) <= report.duration


@pytest.mark.parametrize("progress", [True, "bar"])
def test_a_progress_that_is_no_function_is_refused(path, progress):
    for call in (shardkeep.save, shardkeep.async_save):
        with pytest.raises(UsageError, match="progress= must be"):
            call(path, STATE, progress=progress)
    with pytest.raises(UsageError, match="progress= must be"):
        Manager(path, progress=progress)


def test_a_bar_shows_on_a_terminal_for_a_long_call_alone(path):
    code = """if True:
        import sys, numpy, shardkeep
        from shardkeep._runtime import progress

        state = {"w": numpy.zeros(1000)}
        shardkeep.save(sys.argv[1], state)
        print("quick", file=sys.stderr)
        progress._SECONDS_BEFORE_BAR = 0
        shardkeep.save(sys.argv[1], state, progress=False)
        shardkeep.async_save(sys.argv[1], state).result()
        print("quiet", file=sys.stderr)
        shardkeep.load(sys.argv[1], state)
    """
    command, environment = [sys.executable, "-c", code, path], os.environ | {"TERM": "xterm"}
    ours, theirs = pty.openpty()
    subprocess.run(command, stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert shown.startswith("quick\r\nquiet\r\n")
    assert "shardkeep load: reading data" in shown
    piped = subprocess.run(command, capture_output=True, text=True, check=True)
    assert piped.stderr == "quick\nquiet\n"
