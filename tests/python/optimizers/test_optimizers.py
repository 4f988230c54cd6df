"""Optimizers and schedulers are passed as they are, and need no step before a load."""

import pytest
import torch
import torch.distributed.checkpoint as stock
from torch.distributed.checkpoint.state_dict import get_state_dict

import shardkeep
from shardkeep import MismatchError
from support.tools import DTensor, Shard, assert_same, distribute, needs_torch, ramp, whole

pytestmark = pytest.mark.every_torch


class Job:
    def __init__(self, kind=torch.optim.AdamW, seed=0, steps=0, **options):
        torch.manual_seed(seed)
        self.model = torch.nn.ModuleDict(
            {"used": torch.nn.Linear(3, 2), "idle": torch.nn.Linear(2, 4)}
        )
        self.optimizer = kind(self.model.parameters(), lr=0.1, **options)
        self.state = {"deep": [{"model": self.model}, (self.optimizer,)]}
        self.train(steps)

    def backward(self):
        self.model.used(ramp(3)).square().sum().backward()

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.backward()
            self.optimizer.step()
        return self.model.state_dict(), self.optimizer.state_dict()["state"]


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize(
    "name",
    ["AdamW", "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"],
)
def test_step_4_equals_an_unbroken_run(path, name, has_gradients):
    kind, options = getattr(torch.optim, name), {"momentum": 0.9} if name == "SGD" else {}
    shardkeep.save(path, Job(kind, steps=3, **options).state)
    resumed = Job(kind, seed=1, **options)
    if has_gradients:
        resumed.backward()
    shardkeep.load(path, resumed.state)
    assert_same(resumed.train(1), Job(kind, **options).train(4))


def test_a_layer_without_gradients_stays_stateless(path):
    shardkeep.save(path, Job(steps=3).state)
    resumed = Job()
    resumed.model.idle(ramp(2)).sum().backward()
    resumed.optimizer.step()
    shardkeep.load(path, resumed.state)
    assert set(resumed.optimizer.state) == set(resumed.model.used.parameters())


@pytest.mark.parametrize("steps", [0, 1])
def test_a_missing_moment_is_an_error(path, steps):
    broken = Job(steps=3)
    del broken.optimizer.state[broken.model.used.bias]["exp_avg_sq"]
    shardkeep.save(path, broken.state)
    resumed = Job(seed=1, steps=steps)
    with pytest.raises(MismatchError, match="exp_avg_sq") as caught:
        shardkeep.load(path, resumed.state)
    assert caught.value.key == "deep.1.0"
    assert_same(resumed.train(0), Job(seed=1).train(steps))


def test_a_save_before_the_first_step_changes_nothing(path):
    job = Job()
    shardkeep.save(path, job.state)
    assert not job.optimizer.state
    assert_same(job.train(2), Job().train(2))
    shardkeep.load(path, job.state)
    assert_same(job.train(2), Job().train(2))


def test_every_field_of_the_groups_is_back_before_the_scheduler_is_built(path):
    def make(**fields):
        groups = [{"params": [torch.nn.Parameter(ramp(n))], "lr": 0.1 * n} | fields for n in (1, 2)]
        return torch.optim.AdamW(groups)

    saved, fresh = make(name="decay", betas=(0.5, 0.6)), make()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(saved, 0.5)
    saved.step()
    scheduler.step()
    shardkeep.save(path, {"optimizer": saved})
    shardkeep.load(path, {"optimizer": fresh})
    assert fresh.state_dict()["param_groups"] == saved.state_dict()["param_groups"]
    assert [group["initial_lr"] for group in fresh.param_groups] == [0.1, 0.2]


def test_another_kind_of_optimizer_is_refused_before_the_model_changes(path):
    saved, model = Job(steps=1), Job(seed=1).model
    shardkeep.save(path, {"model": saved.model, "optimizer": saved.optimizer})
    for kind, sign in [(torch.optim.RMSprop, "'betas'"), (torch.optim.Adamax, "'exp_inf'")]:
        with pytest.raises(MismatchError, match=sign) as caught:
            shardkeep.load(path, {"model": model, "optimizer": kind(model.parameters())})
        assert caught.value.key == "optimizer"
    assert_same(model.state_dict(), Job(seed=1).model.state_dict())


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("by_name", [False, True])
def test_what_stock_saved_by_number_or_by_name(path, by_name, steps):
    saved = Job(steps=3)
    states = (
        get_state_dict(saved.model, saved.optimizer) if by_name else (saved.model, saved.optimizer)
    )
    stock.save(dict(zip("mo", states, strict=True)), checkpoint_id=path)
    resumed = Job(seed=1, steps=steps)
    shardkeep.load(path, {"m": resumed.model, "o": resumed.optimizer})
    assert_same(resumed.train(1), Job().train(4))


def test_master_weights_keep_their_precision_unless_cast(path):
    def make():
        return torch.optim.SGD([torch.nn.Parameter(ramp(2).bfloat16())], lr=0.1)

    saved = make()
    saved.state[saved.param_groups[0]["params"][0]]["momentum_buffer"] = ramp(2) + 1 / 3
    shardkeep.save(path, saved)
    for cast, expected in [(False, ramp(2) + 1 / 3), (True, (ramp(2) + 1 / 3).bfloat16())]:
        loaded = shardkeep.load(path, make(), cast=cast)
        assert_same(loaded.state_dict()["state"][0]["momentum_buffer"], expected)


@needs_torch("2.9")
def test_factored_moments_of_a_sharded_parameter(ranks, path):
    def make(size):
        weight = torch.nn.Parameter(distribute(ramp(6, 4), (size,), Shard(0)))
        weight.grad = weight.detach() + 1
        return weight, torch.optim.Adafactor([weight])

    def save(rank):
        weight, optimizer = make(2)
        optimizer.state[weight] = {
            "step": torch.tensor(1.0),
            "row_var": weight.grad.square().mean(-1, keepdim=True),
            "col_var": weight.grad.new_ones(1, 4),
        }
        shardkeep.save(path, optimizer)

    def load(rank):
        weight, optimizer = make(3)
        moment = shardkeep.load(path, optimizer).state[weight]["row_var"]
        assert isinstance(moment, DTensor)
        assert_same(whole(moment), (ramp(6, 4) + 1).square().mean(-1, keepdim=True))

    ranks.run(2, save)
    ranks.run(3, load)


def test_a_schedulers_numbered_keys_come_back_from_stock_as_numbers(path):
    def make(milestones):
        return {"scheduler": torch.optim.lr_scheduler.MultiStepLR(Job().optimizer, milestones)}

    stock.save(make([1, 2]), checkpoint_id=path)
    assert shardkeep.load(path, make([2, 9]))["scheduler"].milestones == {1: 1, 2: 1}
