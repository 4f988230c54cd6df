"""torchtitan's own checkpoint manager, unchanged but for install()."""

import pytest
import torch
import torch.distributed as dist

from support.tools import assert_same, installed, require_package, whole


def make_trainer(folder, mode):
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torchtitan.components.checkpointer.dcp import CheckpointManager
    from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 600), torch.nn.Linear(600, 600))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    adam = AdamW.Config(pattern=".*", fused=False)
    optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
    schedulers = LRSchedulersContainer.Config(warmup_steps=2).build(
        optimizers=optimizers, training_steps=9
    )
    manager = CheckpointManager(
        CheckpointManager.Config(async_mode=mode, interval=1, keep_latest_k=2),
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        ema=None,
        extra_states={},
        sd_adapter=None,
        base_folder=str(folder),
    )
    if mode == "async_with_pinned_mem":  # the one that it would make needs an accelerator
        manager.stager = DefaultStager(StagingOptions(False, True, True, False))

    def take_step(step):
        model(torch.full((2, 8), float(step))).square().mean().backward()
        manager.maybe_wait_for_staging()
        optimizers.step()
        schedulers.step()
        optimizers.zero_grad()

    return manager, take_step, lambda: {k: whole(v).clone() for k, v in model.state_dict().items()}


@pytest.mark.parametrize("mode", ["disabled", "async", "async_with_pinned_mem"])
def test_it_resumes_exactly_in_each_mode(ranks, tmp_path, mode):
    require_package("torchtitan")

    def train(rank):
        with installed():
            manager, take_step, weights = make_trainer(tmp_path, mode)
            for step in range(1, 5):
                take_step(step)
                assert manager.save(step)
            saved = weights()
            take_step(5)
            manager.close()
        return saved, weights()

    def resume(rank):
        with installed():
            manager, take_step, weights = make_trainer(tmp_path, mode)
            assert manager.load()
            loaded = weights()
            take_step(5)
            manager.close()
        return loaded, weights()

    saved, next_weights = ranks.run(2, train)[0]
    kept = sorted(file.parent.name for file in tmp_path.glob("checkpoint/*/manifest.*"))
    assert kept == ["step-3", "step-4"]
    assert_same(ranks.run(2, resume)[0], (saved, next_weights))
    assert_same(ranks.run(3, resume)[0][0], saved)
