"""A state with a frozen base and a small trained part, whose every element tells its step."""

from pathlib import Path

import numpy as np
import torch.distributed as dist

import shardkeep

ROWS, COLUMNS = 240, 512
BASE_BYTES = 2 * ROWS * COLUMNS * 8


def rows_of(whole):
    """This rank's rows of a matrix, or the matrix itself outside a process group."""
    if not dist.is_initialized():
        return whole
    count = len(whole) // dist.get_world_size()
    start = dist.get_rank() * count
    return shardkeep.Sharded(whole.shape, [((start, 0), whole[start : start + count].copy())])


def state_at(step, base=0):
    """`base` is the version of the frozen part. The moment marks the adapter as trained."""
    ramp = np.arange(ROWS * COLUMNS).reshape(ROWS, COLUMNS)
    return {
        "model": {
            "sharded": rows_of(ramp + (base << 32)),
            "replicated": -ramp,
            "adapter": rows_of(ramp[:12, :4] + (step << 32)),
        },
        "optimizer": {"moment": rows_of(ramp[:12, :4] - (step << 32))},
        "step": step,
    }


def _plain(state):
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.pieces[0][1] if isinstance(state, shardkeep.Sharded) else state


def assert_at(state, step, base=0):
    np.testing.assert_equal(_plain(state), _plain(state_at(step, base)))


def restored_step(manager, **options):
    """Restores, checks every element, and returns the step."""
    step, state = manager.restore(state_at(-1, base=-1), **options)
    assert_at(state, step)
    return step


def save_steps(manager, steps):
    """Returns the report of each step that was due."""
    pending = (manager.save(step, state_at(step)) for step in steps)
    return [save.result() for save in pending if save is not None]


def steps_in(directory):
    return sorted(int(step.name[5:]) for step in Path(directory).glob("step-*"))


def base_file(directory, step):
    """The largest data file of a step."""
    files = Path(directory, f"step-{step}").glob("data.*/*")
    return max(files, key=lambda file: file.stat().st_size)
