"""Jobs of real frameworks, unchanged but for install(), resume on another world size."""

import contextlib
import os

import pytest
import torch.distributed as dist
from jobs import AccelerateJob, FabricJob, TransformersJob

from support.tools import assert_same, installed, require_package, whole


def launched(engine, work):
    """As torchrun starts it."""

    def run(rank):
        size = str(dist.get_world_size())
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size
        )
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # the group exists already
        with installed() if engine == "shardkeep" else contextlib.nullcontext():
            return work()

    return run


def snapshot(job):
    weights = {name: whole(p).detach().clone() for name, p in job.module.named_parameters()}
    states = [job.optimizer.state[p] for p in job.module.parameters()]
    assert all(states)
    return weights, [{name: whole(t).clone() for name, t in state.items()} for state in states]


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        pytest.param("shardkeep", "shardkeep", marks=pytest.mark.long),
        ("stock", "shardkeep"),
        ("shardkeep", "stock"),
    ],
)
@pytest.mark.parametrize(
    "kind", [FabricJob, AccelerateJob, TransformersJob], ids=lambda k: k.package
)
def test_it_resumes_and_its_own_tool_merges(ranks, path, tmp_path, kind, saver, loader):
    def save():
        job = kind(seed=0)
        job.step(0)
        job.step(1)
        job.save(path)
        return snapshot(job), [job.step(2), job.step(3)]

    def resume():
        job = kind(seed=1, resume_from=path)
        return snapshot(job), [job.step(2), job.step(3)]

    require_package(kind.package)
    saved, losses = ranks.run(2, launched(saver, save))[0]
    assert any(path.rglob("manifest.*")) == (saver == "shardkeep")
    assert any(path.rglob("__0_0.distcp")) == (saver == "stock")
    restored, resumed_losses = ranks.run(3, launched(loader, resume))[0]
    assert_same(restored, saved)
    assert resumed_losses == pytest.approx(losses, rel=1e-5)

    (tmp_path / "merged").mkdir()
    (merged,) = ranks.run(1, launched(loader, lambda: kind.merge(path, tmp_path / "merged")))
    assert_same(dict(merged), saved[0])
