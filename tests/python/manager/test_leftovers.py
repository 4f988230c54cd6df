"""A manager clears away what its own run has left behind, and never what somebody else brings."""

import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import shardkeep
from shardkeep import Manager
from support.tools import files_in

KILLED_SAVE = """
import resource, signal, sys
import numpy as np
import shardkeep

with shardkeep.Manager(sys.argv[1]) as manager:
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    manager.save(int(sys.argv[2]), {"w": np.zeros(1000)})
"""


def save_steps(root, steps, **options):
    with Manager(root, **options) as manager:
        for step in steps:
            manager.save(step, {"w": np.full(1000, step)})


def kill_a_save(root, step):
    """The process dies at its first write, which leaves a data file and no manifest."""
    command = [sys.executable, "-c", KILLED_SAVE, root, str(step)]
    assert subprocess.run(command).returncode == -signal.SIGXFSZ
    assert list(root.glob(f"step-{step}/data.*/*"))


def move_in(source, destination, meanwhile):
    """Moves a step as `rsync --remove-source-files` would: its data first, then its manifest."""
    destination.mkdir(exist_ok=True)
    meanwhile()
    for entry in sorted(source.iterdir(), key=lambda entry: not entry.is_dir()):
        shutil.move(entry, destination / entry.name)
        if (destination / entry.name).is_dir():
            meanwhile()


def names_in(root):
    return sorted(entry.name for entry in root.iterdir())


@pytest.mark.parametrize("later", [[3], [3, 4], [5]])
def test_a_killed_save_is_passed_over_and_then_cleared_away(path, later):
    save_steps(path, [2])
    kill_a_save(path, 4)
    leftovers = set(files_in(path / "step-4"))
    assert Manager(path).restore().step == 2
    save_steps(path, later)
    assert names_in(path) == [f"step-{step}" for step in (2, *later)]
    assert not leftovers & set(files_in(path / "step-4"))


@pytest.mark.parametrize("is_backup_older", [True, False])
@pytest.mark.parametrize("restarts", [True, False])
def test_a_step_that_is_being_moved_in_arrives_whole(tmp_path, is_backup_older, restarts):
    root, backup = tmp_path / "run", tmp_path / "backup"
    for place, step in [(backup, 3), (root, 10)][:: 1 if is_backup_older else -1]:
        save_steps(place, [step])
    steps = iter(range(11, 99))
    with Manager(root, keep=9) as manager:

        def train():
            if restarts:
                save_steps(root, [next(steps)], keep=9)
            else:
                manager.save(next(steps), 0).result()

        move_in(backup / "step-3", root / "step-3", train)
    assert (shardkeep.load(root / "step-3")["w"] == 3).all()


@pytest.mark.parametrize("is_backup_older", [True, False])
def test_a_killed_save_of_the_same_number_is_no_reason_to_delete(tmp_path, is_backup_older):
    root, backup = tmp_path / "run", tmp_path / "backup"
    for is_backup in (is_backup_older, not is_backup_older):
        save_steps(backup, [3]) if is_backup else kill_a_save(root, 3)
    (data,) = backup.glob("step-3/data.*")
    moved = data.rename(root / "step-3" / data.name)
    files = files_in(moved)
    save_steps(root, [10, 11], keep=1)
    assert files_in(moved) == files != {}


def test_a_checkpoint_that_is_being_moved_over_a_step_keeps_its_data(tmp_path):
    root, other = tmp_path / "run", tmp_path / "other"
    save_steps(root, [3])
    save_steps(other, [3])
    (data,) = other.glob("step-3/data.*")
    moved = data.rename(root / "step-3" / data.name)
    files = files_in(moved)
    save_steps(root, [4])
    assert files_in(moved) == files != {}


def test_an_unfinished_step_without_a_note_stays_until_it_is_deleted(path):
    kill_a_save(path, 1)
    (note,) = path.glob(".saving.1.*")
    note.unlink()  # as the first release would have left it
    with Manager(path, keep=1) as manager:
        manager.save(2, 0).result()
        assert [(one.step, one.state) for one in manager.history()] == [
            (1, "unfinished"),
            (2, "committed"),
        ]
        manager.delete(1)
    assert names_in(path) == ["step-2"]
