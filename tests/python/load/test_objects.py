"""What torch.load and load_state_dict resume, a load resumes too."""

import argparse
import dataclasses

import pytest
import torch
import torch.distributed.checkpoint as stock
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver

import shardkeep
from shardkeep import MismatchError, UntrustedError
from support.moments import moments, take_steps
from support.tools import SENTINEL, assert_same, installed, python, ramp

pytestmark = pytest.mark.every_torch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_a_lazy_module_and_its_optimizer(path):
    def build():
        model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
        return model, torch.optim.AdamW(model.parameters())

    saved, saved_optimizer = build()
    saved(ramp(4, 5))
    shardkeep.save(path, {"model": saved, "optimizer": take_steps(saved, saved_optimizer)})
    model, optimizer = build()
    shardkeep.load(path, {"model": model, "optimizer": optimizer})
    assert_same(model.state_dict(), saved.state_dict())
    assert_same(moments(model, optimizer), moments(saved, saved_optimizer))


def test_a_lazy_module_that_was_saved_before_its_first_batch_stays_lazy(path):
    shardkeep.save(path, nn.LazyLinear(2))
    assert shardkeep.load(path, nn.LazyLinear(2))(ramp(3, 5)).shape == (3, 2)


@pytest.mark.parametrize("channels_before", [0, 2, 5])
def test_buffers_that_their_module_resizes(path, channels_before):
    saved, observer = PerChannelMinMaxObserver(), PerChannelMinMaxObserver()
    saved(ramp(3, 4))
    observer(ramp(channels_before, 4))
    shardkeep.save(path, nn.Sequential(saved))
    shardkeep.load(path, nn.Sequential(observer))
    assert_same(observer.state_dict(), saved.state_dict())


class WithHistory(nn.Linear):
    def __init__(self, length, inputs=2):
        super().__init__(inputs, 2)
        self.history = {"seen": ramp(length), "batches": [ramp(n + 1) for n in range(length)]}

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, history):
        self.history = history


@pytest.mark.parametrize("length_before", [0, 1, 5])
def test_extra_state_that_changes_size(path, length_before):
    shardkeep.save(path, saved := WithHistory(3))
    assert_same(shardkeep.load(path, WithHistory(length_before)).state_dict(), saved.state_dict())


@pytest.mark.parametrize("before", [torch.tensor(0), [ramp(2)], (ramp(2),), {"other": ramp(1)}])
@pytest.mark.parametrize("saved", [torch.tensor(2.5), [ramp(2)], {"a": ramp(2)}])
def test_extra_state_that_changes_its_dtype_or_kind(path, before, saved):
    def holding(history):
        module = WithHistory(0)
        module.history = history
        return module

    shardkeep.save(path, holding(saved))
    loaded = shardkeep.load(path, holding(before)).history
    assert type(loaded) is type(saved)
    assert_same(loaded, saved)


def test_a_tensor_that_a_module_saves_and_loads_itself_may_change_size(path):
    class Metric(nn.Module):
        def __init__(self, total):
            super().__init__()
            self.total = total

        def _save_to_state_dict(self, state, prefix, keep_vars):
            state[f"{prefix}total"] = self.total

        def _load_from_state_dict(self, state, prefix, *_):
            self.total = state[f"{prefix}total"]

    shardkeep.save(path, Metric(ramp(3)))
    assert_same(shardkeep.load(path, Metric(torch.tensor(0.0))).total, ramp(3))


def test_a_weight_or_a_fixed_buffer_of_another_shape_stays_an_error(path):
    shardkeep.save(path, {"linear": WithHistory(3), "norm": nn.BatchNorm1d(3, affine=False)})
    for key, wrong in [("linear", WithHistory(3, 4)), ("norm", nn.BatchNorm1d(4, affine=False))]:
        with pytest.raises(MismatchError, match="shape") as raised:
            shardkeep.load(path, {key: wrong})
        assert raised.value.key in (f"{key}.weight", f"{key}.running_mean")


class Average:
    """It starts as a view of the weights, as its updates are out of place."""

    def __init__(self, model):
        self.weights = dict(model.state_dict())

    def state_dict(self):
        return self.weights

    def load_state_dict(self, saved):
        self.weights = dict(saved)


@pytest.mark.parametrize("order", [("model", "average"), ("average", "model")])
def test_targets_that_alias_each_other_get_their_own_saved_values(path, order):
    shardkeep.save(path, {"model": {"0": ramp(3)}, "average": {"0": ramp(3, start=5)}})
    model = nn.ParameterList([torch.zeros(3)])
    objects = {"model": model, "average": Average(model)}
    shardkeep.load(path, {key: objects[key] for key in order})
    assert (model[0].tolist(), objects["average"].weights["0"].tolist()) == ([0, 1, 2], [5, 6, 7])


def test_a_dict_that_aliases_a_module_gets_new_tensors(path):
    shardkeep.save(path, {"model": {"0": ramp(3)}, "average": {"0": ramp(3, start=5)}})
    model = nn.ParameterList([torch.zeros(3)])
    state = shardkeep.load(path, {"model": model, "average": model.state_dict()})
    assert (model[0].tolist(), state["average"]["0"].tolist()) == ([0, 1, 2], [5, 6, 7])


class Parts:
    def __init__(self, *widths):
        self.modules = [nn.Linear(2, width) for width in widths]

    def state_dict(self):
        return {"weights": [module.weight.detach() for module in self.modules]}

    def load_state_dict(self, saved):
        for module, weight in zip(self.modules, saved["weights"], strict=False):
            module.weight.data.copy_(weight)


@pytest.mark.parametrize("widths", [(1, 1, 1), (1, 3)])
def test_the_weights_that_an_object_hands_on_must_match(path, widths):
    shardkeep.save(path, {"parts": Parts(1, 1)})
    with pytest.raises(MismatchError) as raised:
        shardkeep.load(path, {"parts": Parts(*widths)})
    assert raised.value.key == f"parts.weights.{len(widths) - 1}"


def test_one_tensor_under_two_keys_of_a_dict_becomes_two(path):
    shardkeep.save(path, {"a": ramp(2), "b": ramp(2, start=5)})
    state = dict.fromkeys("ab", torch.zeros(2))
    with pytest.warns(UserWarning, match="'a' is tied.*a new tensor"):
        assert_same(shardkeep.load(path, state), {"a": ramp(2), "b": ramp(2, start=5)})


def test_weights_that_are_tied_only_here_end_as_torch_leaves_them(path):
    def tied():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    shardkeep.save(path, saved := nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    (expected := tied()).load_state_dict(saved.state_dict())
    with pytest.warns(UserWarning, match=r"'0\.weight' is tied"):
        assert_same(shardkeep.load(path, tied()).state_dict(), expected.state_dict())


@dataclasses.dataclass
class Config:
    width: int


def test_the_classes_of_objects_in_the_target_need_no_allow(path):
    with pytest.warns(UserWarning, match="Config"):
        shardkeep.save(path, {"config": Config(3), "earlier": [Config(1), Config(2)]})
    loaded = shardkeep.load(path, {"config": Config(0), "earlier": []})
    assert loaded == {"config": Config(3), "earlier": [Config(1), Config(2)]}
    with pytest.raises(UntrustedError, match=r"Config.*allow=") as raised:
        shardkeep.load(path, {"config": None})
    assert raised.value.key == "config"


@pytest.mark.parametrize("is_native", [True, False])
def test_a_weight_is_never_left_unloaded_because_a_value_was_saved_there(path, is_native):
    stock.save({"weight": argparse.Namespace(shards=[ramp(2)])}, checkpoint_id=path)
    state = {"weight": torch.full((2,), SENTINEL)}
    with installed(strict=False), pytest.raises(MismatchError, match="a tensor here") as raised:
        shardkeep.load(path, state) if is_native else stock.load(state, checkpoint_id=path)
    assert raised.value.key == "weight"


def test_tensors_in_values_return_to_the_current_device_of_their_kind(path):
    """Storages that are marked stand for those of an accelerator, which torch is taught here."""
    code = """
        import argparse, sys, torch, shardkeep

        number, marked, restored = 0, set(), []
        def tag(storage):
            return f"toy:{number}" if storage.data_ptr() in marked else None
        def restore(storage, location):
            if location.startswith("toy"):
                restored.extend([location] * bool(storage.nbytes()))
                return storage
        torch.serialization.register_package(1, tag, restore)

        value = argparse.Namespace(on_device=torch.ones(2), on_host=torch.zeros(3))
        marked.add(value.on_device.data_ptr())
        for number in (0, 3):
            shardkeep.save(f"{sys.argv[1]}/{number}", {"value": value})
        shardkeep.load(f"{sys.argv[1]}/3")
        assert restored == []
        shardkeep.load(f"{sys.argv[1]}/3", {"value": None})
        assert restored == ["toy"], restored
    """
    python(code, path)
    first, second = (next(path.glob(f"{number}/data.*/*")).read_bytes() for number in (0, 3))
    assert first == second  # so ranks on different GPUs are not taken to differ
    loaded = shardkeep.load(path / "3", {"value": None})  # this process has no such device
    assert_same(loaded["value"].on_device, torch.ones(2))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_learning_rate_on_a_gpu_returns_there(path):
    def build(rate):
        weight = nn.Parameter(torch.ones(2, device="cuda"))
        return torch.optim.AdamW([weight], lr=torch.tensor(rate, device="cuda"), capturable=True)

    shardkeep.save(path, {"optimizer": build(0.5), "value": argparse.Namespace(t=ramp(2).cuda())})
    loaded = shardkeep.load(path, {"optimizer": build(0.25), "value": None})
    assert_same(loaded["optimizer"].param_groups[0]["lr"], torch.tensor(0.5, device="cuda"))
    assert_same(loaded["value"].t, ramp(2).cuda())
