"""The stand-ins for torch_xla's CheckpointManager and prime_optimizer, beside the real ones."""

import os
import pickle
import subprocess
import sys
import textwrap
import time
from unittest import mock

import pytest
import torch
from spmd import holds, place, run_pending, shard

import shardkeep
import shardkeep.xla as ours
from support.ranks import free_port
from support.tools import SENTINEL, full_disk, ramp

TWICE_ON_EACH_HOST = (4, 2), (None, "y")
EACH_SHARD_ONCE = (8,), ("x", None)  # which torch_xla's own planner gets right


def stock():
    import torch_xla.experimental.distributed_checkpoint as module

    return module


def manager_of(module, path, *arguments, **options):
    if module is not ours:
        os.makedirs(path, exist_ok=True)  # its ranks race to make it, and the loser fails
    return module.CheckpointManager(str(path), *arguments, chkpt_on_preemption=False, **options)


def state_at(step, layout=EACH_SHARD_ONCE):
    return {"w": place(ramp(8, 4, start=step), *layout), "optim": {"groups": [{"lr": step}]}}


def restores(manager, step, layout=EACH_SHARD_ONCE):
    state = {"w": place(torch.full((8, 4), SENTINEL), *layout), "optim": {"groups": [{"lr": None}]}}
    assert manager.restore(step, state) is None
    return holds(state["w"], ramp(8, 4, start=step)) and state["optim"] == {
        "groups": [{"lr": step}]
    }


def test_the_same_calls_have_the_same_results(ranks, tmp_path):
    def run(module, root):
        manager = manager_of(module, root, 3, 2)
        results = [manager.save(step, state_at(step)) for step in range(7)]
        results += [manager.save_async(1, state_at(1), True), manager.save_async(8, state_at(8))]
        results += [
            manager.join(),
            manager.all_steps(),
            manager.should_save(9),
            restores(manager, 1),
        ]
        for mistake in (
            lambda: manager.restore(5, {}),
            lambda: manager_of(module, root, 0),
            lambda: manager.reached_preemption(1),
        ):
            with pytest.raises(AssertionError):
                mistake()
        torch.distributed.barrier()
        return results, sorted(os.listdir(root))

    both = ranks.run(2, lambda _: (run(ours, tmp_path / "a"), run(stock(), tmp_path / "b")))
    (first, theirs), (second, _) = both  # the original's other ranks never forget a step
    assert first == second == theirs
    assert first[1] == ["1", "6"]


def test_where_the_original_asserts_the_error_also_has_a_kind(ranks, path):
    def work(rank):
        manager = manager_of(ours, path, 1)
        for kind, mistake in (
            (shardkeep.NotFoundError, lambda: manager.restore(5, {})),
            (shardkeep.UsageError, lambda: manager_of(ours, path, save_interval=0)),
            (shardkeep.UsageError, lambda: manager.reached_preemption(1)),
        ):
            with pytest.raises(AssertionError) as caught:
                mistake()
            assert isinstance(pickle.loads(pickle.dumps(caught.value)), kind)

    ranks.run(2, work)


def test_the_oldest_step_is_pruned_although_the_clocks_have_gone_back(ranks, path):
    def work(rank):
        manager = manager_of(ours, path, 1, max_to_keep=2)
        for step, zone in enumerate(["SUMMER-2", "WINTER-1", "WINTER-1"]):
            with mock.patch.dict(os.environ, TZ=zone):
                time.tzset()
                manager.save(step, state_at(step))
        time.tzset()
        return manager.all_steps()

    assert ranks.run(2, work) == [[1, 2]] * 2


def test_each_resumes_from_the_others_directories_and_prunes_them(ranks, path):
    def work(rank):
        for step, module in enumerate([stock(), stock(), ours, ours, stock(), ours]):
            manager = manager_of(module, path, 1, max_to_keep=2)
            assert manager.all_steps() == list(range(step))[-2:]
            assert step == 0 or restores(manager, step - 1)
            manager.save(step, state_at(step))
            torch.distributed.barrier()

    ranks.run(2, work)
    assert sorted(os.listdir(path)) == ["4", "5"]


def test_none_of_the_originals_bugs(ranks, hosts):
    def work(rank):
        manager = manager_of(ours, "run", 1, max_to_keep=2, max_pending_async=3)
        for step in (1, 2, 3, 3, 3):
            manager.save_async(step, state_at(step, TWICE_ON_EACH_HOST))
        manager.join()
        with full_disk(rank == 1):
            manager.save_async(4, state_at(4))
            with pytest.raises(shardkeep.StorageError, match="too large") as caught:
                manager.join()
            assert caught.value.rank == 1
        return manager.all_steps(), restores(manager, 2, TWICE_ON_EACH_HOST)

    assert ranks.run(2, work, hosts) == [([2, 3], True)] * 2


@pytest.mark.parametrize("overlap", [False, True])
def test_a_lazy_tensor_is_saved_as_it_is_at_the_call(ranks, path, overlap):
    def work(rank):
        weight = place(ramp(800, 400), *TWICE_ON_EACH_HOST)
        weight += 1
        state = {"w": weight, "twice": weight * 2}
        shardkeep.async_save(path, state, overlap=overlap)
        weight += 1
        run_pending()
        loaded = shardkeep.load(path)
        return torch.equal(loaded["w"], ramp(800, 400, start=1)) and torch.equal(
            loaded["twice"], 2 * loaded["w"]
        )

    assert ranks.run(2, work) == [True] * 2


def test_priming_shards_the_moments_and_leaves_the_weights(ranks):
    def work(rank):
        import torch_xla

        def prime(module):
            weight = torch.nn.Parameter(ramp(8, 4, start=1).to("xla"))
            shard(weight, *TWICE_ON_EACH_HOST)
            optimizer = torch.optim.AdamW([weight], weight_decay=0.5)
            assert module.prime_optimizer(optimizer) is optimizer
            state = optimizer.state[weight]
            cuts = [
                torch_xla._XLAC._get_xla_sharding_spec(state[name])
                for name in ("exp_avg", "exp_avg_sq")
            ]
            return (cuts, state["step"].item(), optimizer.param_groups[0]["weight_decay"]), holds(
                weight, ramp(8, 4, start=1)
            )

        return prime(ours), prime(stock())

    for (mine, is_unchanged), (theirs, is_unchanged_by_stock) in ranks.run(2, work):
        assert mine == theirs
        assert "devices=" in mine[0][0]
        assert (is_unchanged, is_unchanged_by_stock) == (True, False)


def test_xlas_preemption_signal_makes_both_hosts_save_one_step(path, import_path):
    code = """
        import os, signal, sys, time, torch
        from spmd import prepare

        prepare(host := int(sys.argv[1]))
        import shardkeep.xla

        torch.distributed.init_process_group("gloo", rank=host, world_size=2)
        manager = shardkeep.xla.CheckpointManager(sys.argv[2], 10**6)
        for step in range(1, 5000):
            torch.distributed.barrier()
            time.sleep(0.01)
            if (host, step) == (1, 3):
                os.kill(os.getpid(), signal.SIGTERM)
            if manager.reached_preemption(step) and manager.save_async(step, {"step": step}):
                break
        manager.join()
        print(step, manager.all_steps(), flush=True)
        torch.distributed.barrier()
        os._exit(0)  # XLA's coordinator can abort one process as the other exits
    """
    ports = {name: str(free_port()) for name in ("MASTER_PORT", "XLA_COORDINATOR_PORT")}
    environment = import_path | ports | {"MASTER_ADDR": "localhost"}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    jobs = [
        subprocess.Popen([*command, host, path], env=environment, stdout=subprocess.PIPE, text=True)
        for host in "01"
    ]
    try:
        output, other = (job.communicate(timeout=200)[0].splitlines()[-1] for job in jobs)
    finally:
        for job in jobs:
            job.kill()
    assert output == other
    step = int(output.split()[0])
    assert (output, shardkeep.load(path / str(step))) == (f"{step} [{step}]", {"step": step})
