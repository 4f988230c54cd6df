"""verify: all damage is found and named, in every format and in every host's copy."""

import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardkeep
from support.command import flip, flip_element, refused, report, run
from support.tools import ramp

GRID = ramp(400, 300, start=1000)


def problems_of(*arguments):
    return [
        (p["kind"], p["key"], p["range"])
        for p in report("verify", *arguments, status=1)["problems"]
    ]


def test_a_sound_checkpoint_passes_and_is_told_what_could_not_be_checked(saved, kind):
    found = report("verify", saved / kind, "--finite")
    has_checksums = kind != "safetensors"
    assert found["checked_bytes" if has_checksums else "unchecked_bytes"] >= 480_000
    assert found["unchecked_bytes" if has_checksums else "checked_bytes"] == 0
    assert bool(report("verify", saved / kind)["unverifiable"]) == (kind != "shardkeep")


def test_each_damaged_range_is_named_and_not_just_the_first(saved):
    path = saved / "shardkeep"
    flip_element(next(path.glob("data.*/0.distcp")), GRID, 150 * 300)
    flip_element(next(path.glob("data.*/3.distcp")), GRID, 200 * 300 + 150)
    assert problems_of(path) == [
        ("damaged", "model.grid", [[109, 200], [0, 150]]),
        ("damaged", "model.grid", [[200, 310], [150, 300]]),
    ]


def test_damage_in_foreign_files_is_named_as_finely_as_their_checksums_go(saved):
    flip_element(saved / "dcp/__1_0.distcp", GRID, 150)
    flip_element(saved / "dcp/__2_0.distcp", GRID, 399 * 300)
    assert problems_of(saved / "dcp") == [
        ("damaged", "model.grid", [[0, 200], [150, 300]]),
        ("damaged", "model.grid", [[200, 400], [0, 150]]),
    ]
    flip_element(saved / "torch", GRID, 77)
    assert problems_of(saved / "torch") == [("damaged", "model.grid", [[0, 400], [0, 300]])]


def test_no_byte_of_our_own_files_can_change_unseen(path):
    shardkeep.save(path, {"w": ramp(3, 2), "step": 1})
    for file in [file for file in path.rglob("*") if file.is_file()]:
        for at in range(0, file.stat().st_size, 7):
            flip(file, at)
            assert run("verify", path).status != 0, (file.name, at)
            flip(file, at)
    assert run("verify", path).status == 0


@pytest.mark.parametrize("kind", ["shardkeep", "dcp"])
def test_missing_and_truncated_files_name_their_keys(saved, kind):
    files = sorted((saved / kind).rglob("*.distcp"))
    files[1].unlink()
    files[2].write_bytes(files[2].read_bytes()[:-1])
    found = problems_of(saved / kind)
    assert ("missing", "model.grid", [[0, 200], [150, 300]]) in found
    assert ("damaged", "model.grid", [[200, 400], [0, 150]]) in found
    assert sum(key == "model.grid" for _, key, _ in found) == 2


@pytest.mark.parametrize("kind", ["torch", "safetensors"])
def test_a_file_that_cannot_even_be_opened_is_a_finding(saved, kind):
    (saved / kind).write_bytes((saved / kind).read_bytes()[:100_000])
    (problem,) = report("verify", saved / kind, status=1)["problems"]
    assert "truncated" in problem["what"]


def test_an_unfinished_save_is_a_finding_and_no_checkpoint_is_a_mistake(saved):
    (saved / "dcp/.metadata").unlink()
    assert "no .metadata" in run("verify", saved / "dcp").out
    assert problems_of(saved / "dcp") == [("missing", None, None)]
    refused("verify", saved / "nothing", saying=["no such directory"])
    refused("verify", saved / "shardkeep", saved / "nothing", saying=["no directory", "nothing"])
    refused("verify", saved / "torch", saved / "safetensors", saying=["one checkpoint at a time"])


def test_several_paths_are_the_hosts_parts_and_every_copy_is_checked(private):
    parts = private(copies=2)
    report("verify", *parts)
    assert ("missing", "w", [[100, 200], [0, 400]]) in problems_of(parts[0])
    (second,) = parts[1].glob("data.*/0.distcp")
    flip_element(second, ramp(300, 400), 9)
    found = report("verify", *parts, status=1)
    assert [problem["file"] for problem in found["problems"]] == [str(second)]
    assert "repair" in found["advice"][0]


def test_two_checkpoints_do_not_pass_as_one(saved):
    other = saved / "other"
    shardkeep.save(other, {"w": ramp(2)})
    refused("verify", other, saved / "shardkeep", saying=["different checkpoints"])
    dcp.save({"w": ramp(2)}, checkpoint_id=saved / "other dcp")
    refused("verify", saved / "other dcp", saved / "dcp", saying=["different checkpoints"])


def test_every_path_and_every_promise_of_a_foreign_checkpoint_is_checked(saved, path):
    copy = shutil.copytree(saved / "dcp", saved / "copy")
    flip_element(copy / "__1_0.distcp", GRID, 150 + 300 * 20)
    assert run("verify", saved / "dcp", copy).status != 0
    path.mkdir()
    (path / "weights.safetensors").write_text("junk")
    refused("verify", saved / "dcp", path, saying=["no file of this checkpoint"])

    dcp.save({"step": 1}, checkpoint_id=saved / "value")
    flip(saved / "value/__0_0.distcp", 0)
    assert problems_of(saved / "value") == [("damaged", "step", None)]

    report("convert", saved / "torch", saved / "hf", "--to", "hf", "--prefix", "model")
    index = saved / "hf/model.safetensors.index.json"
    index.write_text(index.read_text().replace('"rows"', '"promised"'))
    assert problems_of(saved / "hf") == problems_of(index) == [("missing", "promised", None)]


def test_nan_and_inf_are_found_on_request(path):
    state = {
        "a": ramp(300, 300).bfloat16(),
        "c": np.array([1, np.inf * 1j]),
        "fine": ramp(3),
        "n": torch.arange(3),
    }
    state["a"][200, 7] = state["a"][299, 0] = torch.nan
    shardkeep.save(path, state)
    report("verify", path)
    assert problems_of(path, "--finite") == [
        ("not_finite", "a", [[200, 201], [7, 8]]),
        ("not_finite", "c", [[1, 2]]),
    ]
    assert "2 NaN and 0 Inf" in run("verify", path, "--finite").out


def test_a_gap_in_a_stock_checkpoint_is_named_and_drawn(saved):
    index = saved / "dcp/.metadata"
    metadata = pickle.loads(index.read_bytes())
    del metadata.state_dict_metadata["model.grid"].chunks[1]
    index.write_bytes(pickle.dumps(metadata))
    shutil.copy(saved / "dcp/__0_0.distcp", saved / "dcp/__9_0.distcp")
    assert problems_of(saved / "dcp") == [("gap", "model.grid", [[0, 200], [150, 300]])]
    assert all(word in run("verify", saved / "dcp").out for word in ("SPMDSavePlanner", "__9_0"))
    assert "MISSING" in run("inspect", saved / "dcp", "model.grid").out
