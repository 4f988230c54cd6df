"""diff: the kinds of difference, tolerances, and what cannot be compared."""

import collections

import numpy as np
import pytest
import torch

import shardkeep
from support.command import flip_element, refused, report, run, sample_state
from support.scaled import Scaled
from support.tools import ramp


def differences(tmp_path, a, b, *options):
    shardkeep.save(tmp_path / "a", a)
    shardkeep.save(tmp_path / "b", b)
    done = run("diff", tmp_path / "a", tmp_path / "b", *options)
    return report("diff", tmp_path / "a", tmp_path / "b", *options, status=min(done.status, 1))[
        "differences"
    ]


def test_one_state_is_equal_in_every_layout_and_format(saved, kind):
    prefixes = ["--prefix-a", "model", "--prefix-b", "model."] * (kind == "safetensors")
    for other in ("shardkeep", "dcp"):
        found = report("diff", saved / other, saved / kind, *prefixes)
        assert (found["shared_keys"], found["largest"]) == (4 if prefixes else 8, 0)


def test_each_kind_of_difference_is_named(saved, path):
    state = sample_state()
    state["model"]["grid"][399, 151] += 0.5
    state["model"]["grid"][3, 4] -= 0.25
    state["model"] |= {"rows": ramp(5, 3), "empty": ramp(0, 4), "new": ramp(1)}
    state["optimizer"] = {"groups": [{"lr": 0.2, "betas": (0.9, 0.99)}]}
    shardkeep.save(path, state)
    found = report("diff", saved / "dcp", path, status=1)
    by_key = {one["key"]: one for one in found["differences"]}
    assert {key: one["kind"] for key, one in by_key.items()} == {
        "model.grid": "elements",
        "model.rows": "dtype",
        "model.empty": "shape",
        "model.new": "only_in_b",
        "optimizer.moment": "only_in_a",
        "optimizer.groups.0.lr": "value",
    }
    assert [by_key["model.grid"][field] for field in ("differing", "largest", "at")] == [
        2,
        0.5,
        [399, 151],
    ]
    assert (by_key["optimizer.groups.0.lr"]["a"], by_key["optimizer.groups.0.lr"]["b"]) == (
        "0.1",
        "0.2",
    )
    assert (found["largest"], found["largest_in"]) == (0.5, "model.grid")


@pytest.mark.parametrize(
    ("a", "b", "options", "count"),
    [
        ([1.0, 100], [1.5, 101], ["--atol", "0.5"], 1),
        ([1.0, 100], [1.5, 101], ["--rtol", "0.01"], 1),
        ([1.0, 100], [1.5, 101], ["--atol", "0.5", "--rtol", "1e-2"], 0),
        ([0.0, np.nan], [-0.0, np.nan], [], 1),
        ([0.0, np.nan, np.inf], [-0.0, np.nan, np.inf], ["--atol", "1e-9"], 0),
        ([1.0, 1, np.inf], [np.nan, np.inf, -np.inf], ["--rtol", "1e9"], 3),
        ([2**62], [2**62 + 1], [], 1),
        ([2**62], [2**62 + 3], ["--atol", "2"], 1),
        ([3 + 4j], [0j], ["--atol", "4.9"], 1),
        ([3 + 4j], [0j], ["--atol", "5"], 0),
        ([True, False], [True, True], [], 1),
    ],
)
def test_tolerances_and_the_edges_of_numbers(tmp_path, a, b, options, count):
    found = differences(tmp_path, np.array(a), np.array(b), *options)
    assert sum(one["differing"] for one in found) == count


def test_an_infinite_distance_is_a_string_in_json_and_a_number_for_people(tmp_path):
    (found,) = differences(tmp_path, {"w": np.array([1.0])}, {"w": np.array([np.nan])})
    assert found["largest"] == "inf"
    assert "largest difference is inf, in w" in run("diff", tmp_path / "a", tmp_path / "b").out


def test_numbers_are_compared_across_dtypes_and_across_many_slabs(tmp_path):
    wide = torch.randn(3000, 700, generator=torch.Generator().manual_seed(0))
    narrow = wide.bfloat16()
    options = ("--ignore-dtype", "--rtol", 2**-8, "--memory", "1MB")
    assert differences(tmp_path, narrow, wide, *options) == []
    narrow[2999, 699] = 100
    assert [one["at"] for one in differences(tmp_path, narrow, wide, *options)] == [[2999, 699]]


def test_values_differ_by_what_they_hold(tmp_path):
    def state(last):
        return {
            "long": [*range(5000), last],
            "array": np.array(["a", str(last)]),
            "set": {last, 5},
            "big": 2**80 + last,
        }

    assert differences(tmp_path, state(1), state(1)) == []
    assert [one["key"] for one in differences(tmp_path, state(1), state(2))] == list(state(1))


def test_what_only_one_side_has_pickled_whole_is_not_called_missing(tmp_path):
    state = {"milestones": collections.Counter([3, 5]), "w": ramp(2)}
    shardkeep.save(tmp_path / "a", state)
    torch.save(state, tmp_path / "b")
    (one,) = report("diff", tmp_path / "a", tmp_path / "b", status=1)["differences"]
    assert (one["key"], one["kind"]) == ("milestones", "not_comparable")
    report("diff", tmp_path / "a", tmp_path / "b", "--exclude", "milestones")


def test_a_tied_name_that_one_side_lacks_is_only_a_note(tmp_path):
    tied = ramp(3)
    assert differences(tmp_path, {"a": tied, "b": tied}, {"a": tied}) == []
    assert len(differences(tmp_path, {"a": tied, "b": tied.clone()}, {"a": tied})) == 1


def test_a_tensor_subclass_is_never_taken_for_equal_unseen(tmp_path):
    one, other = ({"w": Scaled.of(ramp(4, start=start), 2.0)} for start in (1, 2))
    assert differences(tmp_path, one, one) == []
    assert [d["kind"] for d in differences(tmp_path, one, other)] == ["value"]
    assert [d["kind"] for d in differences(tmp_path, one, {"w": ramp(4)})] == ["not_comparable"]


def test_damage_is_an_error_also_in_a_tensor_that_takes_many_reads(tmp_path):
    for name in "ab":
        torch.save({"w": ramp(2000, 1000)}, tmp_path / name)
    flip_element(tmp_path / "b", ramp(2000, 1000), 1_000_000)
    refused("diff", tmp_path / "a", tmp_path / "b", "--memory", "1MB", saying=["checksum", "'w'"])


def test_a_mistake_on_either_side_is_named(saved):
    refused("diff", saved / "dcp", saved / "absent", saying=["absent", "no such"])
    refused(
        "diff",
        saved / "dcp",
        saved / "torch",
        "--prefix-b",
        "modl",
        saying=["--prefix-b", "'model'"],
    )
    refused("diff", saved / "dcp", saved / "torch", "--atol", "nan", saying=["--atol"])
