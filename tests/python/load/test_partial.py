"""Choosing subtrees, renaming keys, and learning what went unmatched."""

import pytest
import torch

import shardkeep
from shardkeep import LoadReport, MismatchError, UsageError
from support.tools import SENTINEL, assert_same, ramp


def saved():
    model = {"module.a.w": ramp(2), "module.b.w": ramp(2, start=5)}
    return {"model": model, "optim": {"state": [ramp(1), ramp(1, start=9)]}, "step": 3}


@pytest.fixture(
    params=[shardkeep.save, lambda path, state: torch.save(state, path)], ids=["native", "torch"]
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
    ("options", "kind", "key", "fact"),
    [
        ({"select": "mod"}, MismatchError, "mod", "'model', 'optim'"),
        ({"select": []}, UsageError, None, "select="),
        ({"select": 3}, UsageError, None, "select="),
        ({"rename": {"modle": "net"}}, MismatchError, "modle", "rename"),
        (
            {"rename": {"model.module.a": "model.module.b"}},
            UsageError,
            "model.module.b.w",
            "exclude=",
        ),
        ({"rename": lambda _: None}, UsageError, None, "'model.module.a.w' to None"),
        ({"rename": "model"}, UsageError, None, "rename="),
        ({"report": {}}, UsageError, None, "LoadReport"),
    ],
)
def test_a_mistaken_option_is_named(checkpoint, options, kind, key, fact):
    with pytest.raises(kind, match=fact) as caught:
        shardkeep.load(checkpoint, **options)
    assert caught.value.key == key


def test_globs_select_exclude_and_rename(checkpoint):
    assert_same(
        shardkeep.load(checkpoint, select="*.w", exclude="*.[a].*"),
        {"model": {"module.b.w": ramp(2, start=5)}},
    )
    assert_same(
        shardkeep.load(checkpoint, select="model", rename={"model.module.*.w": "w_*"}),
        {"w_a": ramp(2), "w_b": ramp(2, start=5)},
    )


def test_what_is_excluded_stays_as_it_is_whatever_its_shape(checkpoint):
    model = {"module.a.w": torch.zeros(2), "module.b.w": torch.full((9,), SENTINEL)}
    shardkeep.load(checkpoint, {"model": model}, exclude="model.module.b")
    assert_same(model, {"module.a.w": ramp(2), "module.b.w": torch.full((9,), SENTINEL)})


def test_a_new_layer_can_be_excluded_although_the_checkpoint_lacks_it(checkpoint):
    model = {name: torch.full((2,), SENTINEL) for name in ("module.a.w", "module.b.w", "head.w")}
    shardkeep.load(checkpoint, {"model": model}, exclude="model.head")
    assert_same(model, saved()["model"] | {"head.w": torch.full((2,), SENTINEL)})


def test_extra_keys_and_missing_ones_are_tolerated_separately(checkpoint):
    def load(names, **options):
        model = {f"module.{name}.w": torch.full((2,), SENTINEL) for name in names}
        shardkeep.load(checkpoint, {"model": model}, **options)
        return [tensor[0].item() for tensor in model.values()]

    assert load("a", ignore_unexpected=True) == [0]
    assert load("abc", ignore_missing=True) == [0, 5, SENTINEL]
    with pytest.raises(MismatchError) as caught:
        load("ac", ignore_unexpected=True)
    assert caught.value.key == "model.module.c.w"
    with pytest.raises(MismatchError) as caught:
        load("ac", ignore_missing=True)
    assert caught.value.key == "model.module.b.w"


@pytest.mark.parametrize(("names", "lacking"), [("abc", "c"), ("ac", "c"), ("xy", "x")])
def test_no_error_advises_an_option_that_would_leave_weights_unloaded(checkpoint, names, lacking):
    with pytest.raises(MismatchError) as caught:
        shardkeep.load(checkpoint, {"model": {f"module.{n}.w": torch.zeros(2) for n in names}})
    assert caught.value.key == f"model.module.{lacking}.w"
    assert "partial" not in str(caught.value)
    assert "ignore_missing" not in str(caught.value)


def test_skipped_state_of_each_rank_is_reported(ranks, path):
    ranks.run(2, lambda rank: shardkeep.save(path, {"loader": shardkeep.PerRank(rank), "step": 3}))
    state, report = {"loader": shardkeep.PerRank(-1), "step": 0}, LoadReport()
    shardkeep.load(path, state, per_rank="skip", report=report)
    assert (state["loader"].value, state["step"], report.skipped) == (-1, 3, ["loader"])
