"""inspect: keys, shards, values and statistics in every format, and the steps of a run."""

import collections
import os

import numpy as np
import pytest
import torch

import shardkeep
from support.command import flip_element, refused, report, run
from support.tools import bytes_read, ramp


def entries_of(*arguments, status=0):
    return {
        entry["key"]: entry for entry in report("inspect", *arguments, status=status)["entries"]
    }


def test_every_format_lists_its_tensors_without_reading_them(saved, kind):
    before = bytes_read()
    entries = entries_of(saved / kind)
    assert bytes_read() - before < 400_000
    assert report("inspect", saved / kind)["format"] == kind
    described = {key: (one["dtype"], one["shape"], one["bytes"]) for key, one in entries.items()}
    assert described["model.grid"] == ("float32", [400, 300], 480_000)
    assert described["model.rows"] == ("bfloat16", [5, 3], 30)
    assert described["model.scalar"] == ("int64", [], 8)
    assert described["model.empty"] == ("float32", [4, 0], 0)
    assert ["model.grid", "float32", "(400,", "300)", "480", "kB"] in [
        line.split()[:6] for line in run("inspect", saved / kind).out.splitlines()
    ]


@pytest.mark.parametrize("kind", ["shardkeep", "dcp"])
def test_bytes_by_rank_and_a_picture_of_who_wrote_each_shard(saved, kind):
    writers = report("inspect", saved / kind)["writers"]
    assert [writer["rank"] for writer in writers] == [0, 1, 2, 3]
    assert sum(w["bytes"] for w in writers) == sum(
        map(os.path.getsize, (saved / kind).rglob("*.distcp"))
    )
    lines = [
        " ".join(line.split()) for line in run("inspect", saved / kind, "*grid").out.splitlines()
    ]
    at = lines.index("axis 0 \\ axis 1 0:150 150:300")
    assert lines[at + 1 : at + 3] == [
        "0:200 [ rank 0 ] [ rank 1 ]",
        "200:400 [ rank 2 ] [ rank 3 ]",
    ]


def test_values_and_statistics(saved, kind):
    entries = entries_of(saved / kind, "--values", "--stats")
    grid = ramp(400, 300, start=1000).double()
    expected = {
        "min": 1000,
        "max": grid.max(),
        "mean": grid.mean(),
        "std": grid.std(correction=0),
        "nan": 0,
        "inf": 0,
    }
    assert entries["model.grid"]["statistics"] == pytest.approx(
        {k: float(v) for k, v in expected.items()}
    )
    assert entries["model.rows"]["first_elements"] == ["0", "1", "2", "3"]
    assert entries["model.scalar"]["first_elements"] == ["7"]
    assert entries["model.empty"]["statistics"]["mean"] is None
    if kind != "safetensors":
        assert entries["step"]["value"] == "1000"
        assert entries["optimizer.groups.0.betas"]["value"] == "(0.9, 0.99)"


def test_statistics_count_what_is_not_finite_and_keep_a_small_spread_around_a_large_mean(path):
    far = 1e9 + np.random.default_rng(0).normal(size=10_000) * 1e-3
    shardkeep.save(
        path,
        {
            "far": far,
            "odd": torch.tensor([1, torch.nan, -torch.inf, 3]).half(),
            "c": np.array([1 - 2j]),
        },
    )
    entries = entries_of(path, "--stats", "--values")
    assert entries["far"]["statistics"]["std"] == pytest.approx(far.std(), rel=1e-3)
    assert entries["odd"]["statistics"] == {
        "min": 1,
        "max": 3,
        "mean": 2,
        "std": 1,
        "nan": 1,
        "inf": 1,
    }
    assert entries["c"]["first_elements"] == ["1-2j"]


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("exploded",)


def test_values_are_shown_without_running_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loop, wide = [1], []
    loop.append(loop)
    for _ in range(60):
        wide = [wide, wide]
    plain = [None, True, -3, 1e-7, 2.0, "it's", (1,), {"b", "a"}]
    torch.save(
        {
            "bomb": Bomb(),
            "plain": plain,
            "loop": collections.deque([loop]),
            "wide": collections.deque([wide]),
        },
        "f",
    )
    entries = entries_of("f", "--values")
    assert entries["bomb"]["value"] == "posix.mkdir('exploded')"
    assert entries["plain"]["value"] == r"[None, True, -3, 1e-07, 2.0, 'it\'s', (1,), {'a', 'b'}]"
    assert "[1, ...]" in entries["loop"]["value"]
    assert entries["wide"]["value"].endswith("...")
    assert not os.path.exists("exploded")


def test_damage_in_one_tensor_does_not_hide_the_others(saved):
    flip_element(next(saved.glob("shardkeep/data.*/0.distcp")), ramp(400, 300, start=1000), 5)
    entries = entries_of(saved / "shardkeep", "--stats", status=1)
    assert "checksum" in entries["model.grid"]["remark"]
    assert entries["model.rows"]["statistics"]["max"] == 14


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("model", 4), ("model.", 4), ("*.gr*", 3), ("step", 1), ("mod?l", 4), ("model.[gr]*", 2)],
)
def test_a_key_is_a_name_a_subtree_or_a_glob(saved, pattern, count):
    assert len(entries_of(saved / "shardkeep", pattern)) == count


def test_a_mistyped_key_gets_near_ones(saved):
    refused("inspect", saved / "dcp", "modle.grid", saying=["did you mean 'model.grid'"])
    refused("inspect", saved / "dcp", "moment", saying=["did you mean 'optimizer.moment'"])
    refused(
        "inspect",
        saved / "dcp",
        "zzzzzz",
        saying=["top-level keys are 'model', 'optimizer', 'step'"],
    )


def test_ties_and_each_ranks_own_state_and_absent_files(private, path):
    tied = ramp(3)
    shardkeep.save(path, {"a": tied, "b": tied})
    assert entries_of(path)["b"]["tied_to"] == "a"
    first, *_ = private()
    assert list(entries_of(first, "cursor")) == ["cursor", "cursor@rank1", "cursor@rank2"]
    assert report("inspect", first)["absent_files"] == 2


def test_a_managers_root_shows_its_steps(path):
    with shardkeep.Manager(path) as manager:
        for step in (1, 2, 10):
            manager.save(step, {"w": ramp(3)}, metric=step / 4)
    next(path.glob("step-2/manifest.*")).write_text("{")
    (path / "step-11").mkdir()
    steps = report("inspect", path)["steps"]
    assert [(one["step"], one["state"], one["metric"]) for one in steps] == [
        (1, "committed", 0.25),
        (2, "damaged", None),
        (10, "committed", 2.5),
        (11, "unfinished", None),
    ]
    assert report("verify", path)["directory"] == "step-10"
