"""Optimizers within other objects, and state that they keep by position: right, or an error."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.optim import AdamW

import shardkeep
from shardkeep import MismatchError
from support.moments import layers, moments, take_steps
from support.tools import assert_same, installed

pytestmark = pytest.mark.every_torch


class Wrapper:
    def __init__(self, optimizer):
        self.inner = optimizer

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved)


class OptimizerWithoutGroups(Wrapper, torch.optim.Optimizer):
    pass


class Nested(Wrapper):
    def state_dict(self):
        return {"base": self.inner.state_dict()}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["base"])


class Lookahead(OptimizerWithoutGroups):
    def state_dict(self):
        slow = [weight.detach().clone() for weight in self.inner.param_groups[0]["params"]]
        return self.inner.state_dict() | {"slow": slow}


def job(order, wrap, make=AdamW):
    model = layers(order).bfloat16()
    optimizer = make(model.parameters())
    return model, optimizer, {"model": model, "optimizer": wrap(optimizer)}


@pytest.mark.parametrize("wrap", [Wrapper, OptimizerWithoutGroups])
def test_a_wrapper_that_hands_the_state_on_is_matched_by_name(path, wrap):
    model, optimizer, state = job("abc", wrap)
    for entry in take_steps(model, optimizer).state.values():
        entry["exp_avg"] = entry["exp_avg"].float() + 1 / 3
    shardkeep.save(path, state)
    *resumed, state = job("cab", wrap)
    shardkeep.load(path, state)
    assert_same(moments(*resumed), moments(model, optimizer))


@pytest.mark.parametrize("wrap", [Nested, Lookahead])
def test_state_by_position_loads_in_its_order_and_in_no_other(path, wrap):
    model, optimizer, state = job("abc", wrap)
    take_steps(model, optimizer)
    shardkeep.save(path, state)
    *resumed, state = job("abc", wrap)
    shardkeep.load(path, state)
    assert_same(moments(*resumed), moments(model, optimizer))
    with pytest.raises(MismatchError) as caught:
        shardkeep.load(path, job("cab", wrap)[2])
    assert caught.value.key == "optimizer"


def test_dcps_calls_keep_stocks_positions_and_refuse_others(path):
    def stepped(order):
        model, optimizer, state = job(order, lambda one: one)
        take_steps(model, optimizer)
        return state

    with installed():
        index = dcp.save(stepped("ab"), checkpoint_id=path)
        assert "optimizer.state.0.exp_avg" in index.state_dict_metadata
        dcp.load(stepped("ab"), checkpoint_id=path)
        with pytest.raises(MismatchError, match="by position") as caught:
            dcp.load(stepped("ba"), checkpoint_id=path)
        assert caught.value.key == "optimizer"


def test_stages_that_swap_places_do_not_get_each_others_positions(ranks, path):
    def save(rank):
        model, optimizer, state = job(["ab", "cd"][rank], Nested)
        take_steps(model, optimizer)
        shardkeep.save(path, state)

    ranks.warn(2, save, "'optimizer.base.state")
    ranks.run(2, lambda rank: bool(shardkeep.load(path, job(["ab", "cd"][rank], Nested)[2])))
    ranks.fail(
        2,
        lambda rank: shardkeep.load(path, job(["cd", "ab"][rank], Nested)[2]),
        "by position",
        kind=MismatchError,
        key="optimizer",
    )


def test_the_history_of_lbfgs_needs_its_order(path):
    shardkeep.save(path, job("ab", lambda one: one, torch.optim.LBFGS)[2])
    with pytest.raises(MismatchError, match="history") as caught:
        shardkeep.load(path, job("ba", lambda one: one, torch.optim.LBFGS)[2])
    assert caught.value.key == "optimizer"


def with_scheduler(order, wrap=lambda one: one):
    model = layers(sorted(order))
    rates = {"a": 1.0, "b": 0.5, "c": 0.25, "d": 0.125}
    optimizer = AdamW([{"params": model[name].parameters(), "lr": rates[name]} for name in order])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    return {"model": model, "optimizer": wrap(optimizer), "scheduler": wrap(scheduler)}


def test_a_wrapped_scheduler_is_not_given_another_groups_rate(path):
    shardkeep.save(path, with_scheduler("ab", Wrapper))
    shardkeep.load(path, with_scheduler("ab", Wrapper))
    with pytest.raises(MismatchError, match="'scheduler'") as caught:
        shardkeep.load(path, with_scheduler("ba", Wrapper))
    assert caught.value.key == "optimizer"


def test_nor_is_a_scheduler_that_is_loaded_by_itself(path):
    shardkeep.save(path, with_scheduler("ab"))
    with pytest.raises(MismatchError, match=r"\[1\.0, 0\.5\]") as caught:
        shardkeep.load(path, {"scheduler": with_scheduler("ba")["scheduler"]})
    assert caught.value.key == "scheduler"


def test_a_scheduler_is_not_given_another_stages_rates(ranks, path):
    def load(rank):
        shardkeep.load(path, with_scheduler(["cd", "ab"][rank]))

    ranks.warn(2, lambda rank: shardkeep.save(path, with_scheduler(["ab", "cd"][rank])), "base_lrs")
    ranks.fail(2, load, "'scheduler'", kind=MismatchError, key="optimizer")


def test_an_optimizer_is_restored_in_its_turn(path):
    class SetsTheRate(Wrapper):
        def state_dict(self):
            return {}

        def load_state_dict(self, saved):
            self.inner.param_groups[0]["lr"] = 7

    optimizer = AdamW(layers("a").parameters())
    shardkeep.save(path, state := [optimizer, SetsTheRate(optimizer)])
    assert shardkeep.load(path, state)[0].param_groups[0]["lr"] == 7
