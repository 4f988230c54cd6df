"""Choosing subtrees, renaming keys, and learning what went unmatched."""

import pytest
import torch

import shardkeep
from shardkeep import CheckpointError, LoadReport
from support.tools import SENTINEL, assert_same, ramp


def saved():
    model = {"module.a.w": ramp(2), "module.b.w": ramp(2, start=5)}
    return {"model": model, "optim": {"state": [ramp(1), ramp(1, start=9)]}, "step": 3}


@pytest.fixture(
    params=[shardkeep.save, lambda path, state: torch.save(state, path)], ids=["own", "torch"]
)
def checkpoint(path, request):
    request.param(path, saved())
    return path


def test_select_builds_only_what_it_names(checkpoint):
    assert shardkeep.load(checkpoint, select="step") == {"step": 3}
    loaded = shardkeep.load(checkpoint, select=["model.module.b", "optim."])
    assert_same(loaded, {"model": {"module.b.w": ramp(2, start=5)}, "optim": saved()["optim"]})


def test_select_leaves_the_rest_of_into_alone(checkpoint):
    class Untouchable:
        state_dict = dict
        load_state_dict = pytest.fail

    model = {"module.a.w": torch.full((2,), SENTINEL), "module.b.w": torch.full((9,), SENTINEL)}
    state = shardkeep.load(checkpoint, {"model": model, "step": 0}, select="model.module.a")
    assert (model["module.a.w"].tolist(), state["step"]) == ([0, 1], 0)
    assert (model["module.b.w"] == SENTINEL).all()
    shardkeep.load(checkpoint, {"optim": Untouchable(), "step": 0}, select="step")


@pytest.mark.parametrize(
    "rename",
    [
        {"model.module": "net"},
        {"model.module.": "net."},
        lambda name: name.replace("model.module", "net"),
    ],
)
def test_renamed_keys_fill_a_module(checkpoint, rename):
    net = torch.nn.ModuleDict(
        {name: torch.nn.ParameterDict({"w": torch.zeros(2)}) for name in "ab"}
    )
    shardkeep.load(checkpoint, {"net": net}, rename=rename)
    assert net.b["w"].tolist() == [5, 6]


def test_a_subtree_becomes_the_root_and_keys_swap(checkpoint):
    rename = {"model.module": "", "model.module.a": "b", "model.module.b": "a"}
    assert_same(
        shardkeep.load(checkpoint, select="model", rename=rename),
        {"b.w": ramp(2), "a.w": ramp(2, start=5)},
    )


def test_the_report_has_both_sides_and_all_ranks(ranks, checkpoint):
    def work(rank):
        model = {"module.a.w": torch.zeros(2).half(), f"new{rank}": torch.full((1,), SENTINEL)}
        state = {"model": model} | ({"step": 0} if rank else {})
        shardkeep.load(checkpoint, state, partial=True, cast=True, report=(report := LoadReport()))
        return (report.missing, report.unexpected), [tensor.tolist() for tensor in model.values()]

    report = (["model.new0", "model.new1"], ["model.module.b.w", "optim.state.0", "optim.state.1"])
    assert ranks.run(2, work) == [(report, [[0, 1], [SENTINEL]])] * 2


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"select": "mod"}, "select= names 'mod', which the checkpoint lacks.*'model', 'optim'"),
        ({"select": []}, "select= must be"),
        ({"select": 3}, "select= must be"),
        ({"rename": {"modle": "net"}}, "rename= names 'modle'"),
        ({"rename": {"model.module.a": "model.module.b"}}, "which another entry takes"),
        ({"rename": lambda _: None}, "from 'model.module.a.w' to None"),
        ({"rename": "model"}, "rename= must be a dict or a function"),
        ({"report": {}}, "must be a shardkeep.LoadReport"),
    ],
)
def test_a_mistaken_option_is_named(checkpoint, options, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        shardkeep.load(checkpoint, **options)
