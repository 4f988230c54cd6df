"""torch.compile, DDP, FSDP1 and activation checkpointing come and go with no `rename`."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardkeep
from shardkeep._adapters.torch import fsdp1
from support.command import report
from support.moments import layers, moments, named_parameters, take_steps
from support.tools import assert_same, needs_torch, ramp

pytestmark = pytest.mark.every_torch


def each_layer(wrap):
    return lambda model: nn.ModuleDict({name: wrap(layer) for name, layer in model.items()})


def compiled(model):
    return torch.compile(model, backend="eager")


WRAPPERS = {
    "bare": lambda model: model,
    "compiled": compiled,
    "compiled layers": each_layer(compiled),
    "checkpointed layers": each_layer(checkpoint_wrapper),
    "ddp": nn.parallel.DistributedDataParallel,
    "all": lambda model: compiled(
        nn.parallel.DistributedDataParallel(each_layer(checkpoint_wrapper)(model))
    ),
}


@pytest.mark.parametrize("saved_in", WRAPPERS)
def test_weights_and_moments_pass_between_any_two(ranks, path, saved_in):
    def build(wrapper, seed):
        model = WRAPPERS[wrapper](layers("ab", seed))
        return model, torch.optim.AdamW(model.parameters())

    def work(rank):
        saved, saved_optimizer = build(saved_in, seed=0)
        shardkeep.save(path, {"model": saved, "optimizer": take_steps(saved, saved_optimizer)})
        for wrapper in WRAPPERS:
            model, optimizer = build(wrapper, seed=1)
            shardkeep.load(path, {"model": model, "optimizer": optimizer})
            assert_same(named_parameters(model), named_parameters(saved))
            assert_same(moments(model, optimizer), moments(saved, saved_optimizer))

    ranks.run(2, work)


@needs_torch("2.9")
def test_fsdp1_comes_and_goes(ranks, path):
    def work(rank):
        from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

        def wrapped(seed):
            model = FullyShardedDataParallel(layers("ab", seed), device_id=torch.device("cpu"))
            FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
            return model

        shardkeep.save(path, compiled(layers("ab", seed=0)))
        shardkeep.save(path, shardkeep.load(path, wrapped(seed=1)))
        bare = shardkeep.load(path, layers("ab", seed=2))
        assert_same(bare.state_dict(), layers("ab", seed=0).state_dict())

    ranks.run(2, work)


@needs_torch("2.9")
def test_the_trainers_stand_ins_for_fsdp1_bring_back_weights_and_moments(ranks, path):
    def work(rank):
        from torch.distributed.fsdp import FullyShardedDataParallel

        def trained(seed):
            model = FullyShardedDataParallel(layers("ab", seed), device_id=torch.device("cpu"))
            optimizer = torch.optim.Adam(model.parameters())
            for parameter in model.parameters():
                parameter.grad = torch.full_like(parameter, seed + 1)
            optimizer.step()
            return model, optimizer

        (saved, saved_optimizer), (model, optimizer) = trained(seed=0), trained(seed=1)
        shardkeep.save(path, list(fsdp1.stand_ins(saved, [saved_optimizer])))
        with fsdp1.loading(model, [optimizer]) as stand_ins:
            shardkeep.load(path, list(stand_ins))
        assert_same([p.data for p in model.parameters()], [p.data for p in saved.parameters()])
        assert_same(optimizer.state_dict()["state"], saved_optimizer.state_dict()["state"])

    ranks.run(2, work)


def test_a_file_of_a_wrapped_model_fills_a_bare_one(path):
    torch.save({f"module._orig_mod.{k}": v for k, v in layers("a").state_dict().items()}, path)
    assert_same(shardkeep.load(path, layers("a", seed=1)).state_dict(), layers("a").state_dict())


def test_a_layer_that_is_called_module_keeps_its_own_weights(ranks, path):
    def build(start):
        model = nn.Module()
        model.w = nn.Parameter(ramp(2, start=start))
        model.module = nn.ParameterDict({"w": ramp(2, start=start + 5)})
        return model

    def work(rank):
        shardkeep.save(path, nn.parallel.DistributedDataParallel(build(0)))
        assert_same(shardkeep.load(path, build(50)).state_dict(), build(0).state_dict())

    ranks.run(1, work)


def partly_compiled(seed=0):
    blocks = [layers("ab", seed + number) for number in range(2)]
    return nn.ModuleList([blocks[0], compiled(blocks[1])])


def test_a_glob_fits_blocks_with_and_without_a_wrapper(path):
    shardkeep.save(path, saved := partly_compiled())
    model = shardkeep.load(path, partly_compiled(seed=5), select="?.a")
    expected = named_parameters(partly_compiled(seed=5))
    expected |= {name: one for name, one in named_parameters(saved).items() if ".a." in name}
    assert_same(named_parameters(model), expected)


def test_diff_and_an_export_to_hugging_face_look_through_them(path, tmp_path):
    bare = named_parameters(model := partly_compiled())
    shardkeep.save(path, {"model": nn.ModuleDict({"module": model})})
    shardkeep.save(tmp_path / "bare", {"model": bare})
    assert not report("diff", path, tmp_path / "bare")["differences"]
    with pytest.warns(UserWarning, match=r"config\.json"):
        shardkeep.convert(path, tmp_path / "hf", to="hf", prefix="model")
    assert_same(dict(shardkeep.load(tmp_path / "hf")), bare)
