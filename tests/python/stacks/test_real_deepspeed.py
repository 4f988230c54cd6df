"""Checkpoints that the real DeepSpeed writes now, judged by its own readers.

DEEPSPEED may name a folder with another version, as `pip install --target` makes one.
"""

import numpy as np
import pytest
import torch

import shardkeep
from support import deepspeed_jobs
from support.command import report
from support.deepspeed_jobs import STEPS, VARIANTS
from support.stack_models import DeepSpeedModel, loss_of, named_state, two_groups
from support.stacks import assert_has

pytestmark = pytest.mark.long


def make(name, directory):
    deepspeed_jobs.make_in_subprocess(directory, name)
    with np.load(directory / name / "expected.npz") as expected:
        return directory / name / "checkpoint", dict(expected)


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_has_the_values_that_deepspeed_gives(name, tmp_path):
    source, expected = make(name, tmp_path)
    assert_has(shardkeep.load(source), expected)
    assert report("verify", source)["problems"] == []
    if name == "zero0":  # its optimizer is torch's own state dict, with positions for keys
        return
    variant = VARIANTS[name]
    model = variant.model()
    optimizer = variant.optimizer(two_groups(model))
    state = {"model": model, "optimizer": optimizer}
    shardkeep.load(source, state, cast=True, ignore_missing="without-frozen" in name)
    trained = {key: right for key, right in expected.items() if "frozen" not in key}
    assert_has(named_state(model, optimizer), trained)
    loss_of(model, seed=0).backward()
    optimizer.step()
    if "overflows" in name:
        assert shardkeep.load(source, select="skipped_steps")["skipped_steps"] > 0


def test_zero3_on_three_ranks_goes_on_as_fsdp2_on_two(tmp_path, ranks):
    source, expected = make("zero3-fp32", tmp_path)

    def train(shard):
        model = shard(DeepSpeedModel())
        optimizer = torch.optim.AdamW(two_groups(model), foreach=False)
        with shardkeep.Manager(source) as manager:
            assert manager.restore({"model": model, "optimizer": optimizer}).step == STEPS
        assert_has(named_state(model, optimizer), expected)
        losses = []
        for step in range(STEPS, STEPS + 5):
            (loss := loss_of(model, seed=step)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    sharded = ranks.run(2, lambda _: train(torch.distributed.fsdp.fully_shard))
    assert sharded[0] == sharded[1] == train(lambda model: model)


def test_zero3_becomes_a_folder_that_transformers_loads(tmp_path):
    from transformers import AutoModelForCausalLM

    source, expected = make("zero3-llama", tmp_path)
    deepspeed_jobs.llama().config.save_pretrained(tmp_path / "base")
    shardkeep.convert(
        source, tmp_path / "hf", to="hf", prefix="model", config_from=tmp_path / "base"
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    weights = {key: right for key, right in expected.items() if key.startswith("model.")}
    assert_has({"model": model.state_dict()}, weights)


@pytest.mark.parametrize("kind", ["tensor", "pipeline", "expert"])
def test_model_parallelism_is_refused_by_name(kind, tmp_path):
    deepspeed_jobs.make_in_subprocess(tmp_path, kind)
    with pytest.raises(shardkeep.UnsupportedError, match=f"DeepSpeed with {kind} parallelism"):
        shardkeep.load(tmp_path / kind / "checkpoint")
