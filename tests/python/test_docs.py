"""The code in the manual runs."""

import re
from pathlib import Path

import numpy as np
import pytest

import shardkeep
from shardkeep import Sharded
from support.tools import flip_a_bit, ramp

DOCS = Path(__file__).parents[2] / "docs"


def run_examples(page):
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    return names


def test_the_first_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("usage.md")["state"]["model"]["weight"].trace() == 3


def test_the_loop_for_a_long_run_and_its_restart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (run_examples("long-runs.md") for _ in range(2))
    assert (first["manager"].steps(), second["restored"].step) == ([30, 40, 50], 50)
    assert first["model"].weight.tolist() == second["model"].weight.tolist()


def test_the_line_that_moves_a_job(path):
    import torch.distributed.checkpoint as dcp

    try:
        run_examples("migration.md")
        dcp.save({"step": 1}, checkpoint_id=path)
    finally:
        shardkeep.uninstall()
    assert any(path.glob("manifest.*"))


def test_the_format_page_is_enough_for_a_reader(ranks, path):
    def wholes():
        return {
            "scalar": ramp(start=3).numpy(),
            "empty": ramp(4, 0).numpy(),
            "pieces": np.arange(40_000_000, dtype=np.int32),
            "grid": ramp(400, 300).numpy(),
            "irregular": ramp(4, 4).numpy(),
        }

    def save(rank):
        state = wholes()
        grid, irregular = state["grid"], state["irregular"]
        rows = [((at, 0), grid[at : at + 50]) for at in range(50 * (rank % 2), 400, 100)]
        parts = [
            ((0, 0), irregular[:2]),
            ((2, 0), irregular[2:, :1]),
            ((2, 1), irregular[2:, 1:]),
        ]
        state["grid"] = Sharded(grid.shape, rows)
        state["irregular"] = Sharded(irregular.shape, [parts[rank]])
        shardkeep.save(path, state)

    ranks.run(3, save)
    read_tensor = run_examples("format.md")["read_tensor"]
    for name, whole in wholes().items():
        np.testing.assert_array_equal(read_tensor(path, name), whole, strict=True)

    for file in path.glob("data.*/*"):
        flip_a_bit(file)
    with pytest.raises(AssertionError):
        read_tensor(path, "pieces")
