"""A local tier and unchanged tensors, in jobs of several JAX processes."""

import shutil

from jax_job import assert_holds, like, on_mesh, place, ramp

import shardkeep

BASE = ramp(240, 512)


def wholes(step):
    return {"base": BASE, "adapter": ramp(24, 4, start=step), "moment": ramp(24, 4, start=-step)}


def test_a_frozen_base_is_reused_and_the_root_restores_on_other_hosts(
    two_by_four, three_by_two, path, tmp_path
):
    def manager_of(rank):
        return shardkeep.Manager(path, keep=2, local=tmp_path / "local" / str(rank))

    def train(rank):
        with manager_of(rank) as manager:
            for step in range(1, 6):
                state = {k: place(v, on_mesh((8,), "x")) for k, v in wholes(step).items()}
                report = manager.save(step, state).result()
        return report.reused_bytes, manager.drained_step()

    def resume(rank):
        sharding = on_mesh((6,), "x")
        with manager_of(rank) as manager:
            step, state = manager.restore({k: like(v, sharding) for k, v in wholes(0).items()})
        for name, whole in wholes(5).items():
            assert_holds(state[name], whole, sharding)
        return step

    for reused_bytes, drained_step in two_by_four.run(train):
        assert (reused_bytes >= BASE.nbytes, drained_step) == (True, 5)
    shutil.rmtree(tmp_path / "local" / "1")
    assert three_by_two.run(resume) == [5, 5, 5]
