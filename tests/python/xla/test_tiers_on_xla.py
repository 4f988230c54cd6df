"""A local tier and unchanged tensors, on two hosts of torch_xla."""

import shutil

import torch
from spmd import holds, place

import shardkeep
from support.tools import ramp

BASE = ramp(240, 512)


def wholes(step):
    return {"base": BASE, "adapter": ramp(8, 4) + step, "moment": ramp(8, 4) - step}


def test_a_frozen_base_is_reused_and_a_lost_host_restores_from_the_root(ranks, hosts, path):
    def train(rank):
        with shardkeep.Manager(path, keep=2, local="local") as manager:
            for step in range(1, 6):
                state = {k: place(v, (8,), ("x", None)) for k, v in wholes(step).items()}
                report = manager.save(step, state).result()
        return report.reused_bytes, manager.drained_step()

    def resume(rank):
        blank = {k: place(torch.zeros_like(v), (4, 2), ("x", "y")) for k, v in wholes(0).items()}
        with shardkeep.Manager(path, keep=2, local="local") as manager:
            step, state = manager.restore(blank)
        return step, [holds(state[name], whole) for name, whole in wholes(5).items()]

    for reused_bytes, drained_step in ranks.run(2, train, hosts):
        assert (reused_bytes >= BASE.nbytes, drained_step) == (True, 5)
    shutil.rmtree(hosts[1] / "local")
    assert ranks.run(2, resume, hosts) == [(5, [True] * 3)] * 2
