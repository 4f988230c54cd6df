"""Jobs of several JAX processes, also those in which each process holds every shard twice."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from jax_job import Job, as_on_accelerators, assert_holds, like, on_mesh, place, ramp

import shardkeep
from support.ranks import assert_failed, free_port

EXAMPLE = Path(__file__).parents[3] / "examples/jax_run.py"


def wholes(version):
    return {
        "weight": ramp(6, 2, start=version),
        "bias": ramp(2, start=version),
        "large": ramp(2400, 3000, start=version),
    }


def saving(path, version=0):
    def save(rank):
        specs = {"weight": (None, "y"), "bias": (), "large": ("x",)}
        state = {k: place(v, on_mesh((4, 2), *specs[k])) for k, v in wholes(version).items()}
        return shardkeep.save(path, state | {"loader": shardkeep.PerRank(rank)}).bytes

    return save


def loading(path, version=0):
    def load(rank):
        specs = {"weight": ("x", "y"), "bias": ("y",), "large": (None, ("x", "y"))}
        shardings = {name: on_mesh((3, 2), *spec) for name, spec in specs.items()}
        into = {name: like(whole, shardings[name]) for name, whole in wholes(version).items()}
        loaded = shardkeep.load(path, into | {"loader": None}, per_rank="all")
        assert loaded["loader"] == [0, 1]
        for name, whole in wholes(version).items():
            assert_holds(loaded[name], whole, shardings[name])

    return load


def test_a_shared_directory(two_by_four, three_by_two, path):
    for version in range(2):
        stored, _ = two_by_four.run(saving(path, version))
        three_by_two.run(loading(path, version))
    assert 0 <= stored - sum(whole.nbytes for whole in wholes(0).values()) < 20_000


def test_private_directories_that_are_swapped_and_joined_by_an_empty_one(
    two_by_four, three_by_two, hosts
):
    for version in range(2):
        two_by_four.run(saving("ckpt", version), hosts)
        three_by_two.run(loading("ckpt", version), [hosts[1], hosts[2], hosts[0]])
    assert not any(hosts[2].iterdir())
    three_by_two.fail(
        loading("ckpt"),
        "large",
        kind=shardkeep.DamagedError,
        directories=[hosts[0], hosts[2], hosts[3]],
    )


def test_a_second_copy_outlives_a_host(two_by_four, three_by_two, hosts):
    def load(rank):
        sharding = on_mesh((6,), None, "x")
        assert_holds(shardkeep.load("ckpt", like(ramp(8, 6), sharding)), ramp(8, 6), sharding)

    two_by_four.run(
        lambda rank: shardkeep.save("ckpt", place(ramp(8, 6), on_mesh((8,), "x")), copies=2), hosts
    )
    three_by_two.run(load, hosts[1:])


@pytest.mark.storage
def test_a_bucket(two_by_four, three_by_two, gcs, gs_url):
    variables = dict(os.environ)
    for job, work in [(two_by_four, saving(gs_url)), (three_by_two, loading(gs_url))]:
        job.run(lambda rank: os.environ.update(variables))
        job.run(work)
    assert ".metadata" in gcs.names(gs_url)


@pytest.mark.parametrize("is_async", [False, True])
def test_only_what_a_process_writes_leaves_its_devices(two_by_four, path, is_async):
    specs = [(), (None, "y"), ("x",), ("x", "y")]
    shapes = [(4, 2), (1024, 1024)]

    def save(rank):
        state = [place(ramp(*s), on_mesh((4, 2), *spec)) for s in shapes for spec in specs]
        with as_on_accelerators() as copies:
            shardkeep.async_save(path, state).result() if is_async else shardkeep.save(path, state)
        return sum(copies)

    expected = [ramp(*shape) for shape in shapes for _ in specs]
    assert sum(two_by_four.run(save)) == sum(whole.nbytes for whole in expected)
    np.testing.assert_equal(shardkeep.load(path), expected)


@pytest.mark.parametrize("spans_processes", [True, False])
def test_replicas_that_differ_in_one_element_return_to_their_process(
    two_by_four, path, spans_processes
):
    def work(rank):
        whole = ramp(1024, 1024)
        whole[700, 3] += rank
        alone = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        sharding = on_mesh((8,)) if spans_processes else alone
        with as_on_accelerators() as copies, jax.set_mesh(on_mesh((8,)).mesh):
            shardkeep.save(path, {"w": place(whole, sharding)})
        assert_holds(shardkeep.load(path, {"w": like(whole, sharding)})["w"], whole, sharding)
        assert sum(copies) == whole.nbytes

    two_by_four.warn(work, "'w'", "differ")


def test_what_one_process_holds_stays_its_own_under_a_mesh(two_by_four, path):
    def work(rank):
        first = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], ("x",)), jax.P())
        parts = [jax.device_put(ramp(2), device) for device in first.addressable_devices]
        stage = jax.make_array_from_single_device_arrays((2,), first, parts, dtype="float32")
        state = {"stage": stage, "own": shardkeep.PerRank(jax.numpy.asarray(float(rank)))}
        with jax.set_mesh(on_mesh((8,)).mesh):
            shardkeep.save(path, state)
            shardkeep.load(path, state)
        assert_holds(state["stage"], ramp(2), first)
        own = state["own"].value
        return own.item(), own.committed, own.weak_type

    assert two_by_four.run(work) == [(0, False, True), (1, False, True)]


def test_one_bad_leaf_fails_all_and_an_absent_process_is_named(two_by_four, tmp_path):
    def save(rank):
        array = jax.numpy.ones(2)
        if rank == 1:
            array.delete()
        shardkeep.save(tmp_path / "bad", {"w": array})

    two_by_four.fail(save, "deleted", kind=shardkeep.UsageError, key="w", rank=1)
    first, _ = two_by_four.attempt(
        lambda rank: rank or shardkeep.save(tmp_path / "a", 1, timeout=1)
    )
    assert_failed(first, kind=shardkeep.TimedOutError, rank=1)
    two_by_four.run(saving(tmp_path / "b"))


def test_messages_of_many_megabytes_pass_and_leave_no_keys_behind(two_by_four, path):
    def save(rank):
        for _ in range(3):
            shardkeep.save(path, {str(rank) * 5_000_000: 1})
        return jax._src.distributed.global_state.client.key_value_dir_get_bytes("shardkeep")

    assert sum(len(value) for _, value in two_by_four.run(save)[0]) < 10_000


def test_background_saves_beside_collectives(two_by_four, path):
    def train(rank):
        step_once = jax.jit(lambda x: x + x.mean() * 0 + 1, donate_argnums=0)
        array = place(ramp(8, 8), on_mesh((8,), "x"))
        with shardkeep.Manager(path, keep=2) as manager:
            for step in range(1, 11):
                array = step_once(array)
                manager.save(step, array)
            assert_holds(manager.restore(array, step=9).state, ramp(8, 8, start=9), array.sharding)

    two_by_four.run(train)


def test_a_sigterm_that_only_jax_has_caught_stops_all_and_then_the_runtime_is_missed(path):
    def train(rank):
        with shardkeep.Manager(path) as earlier:
            earlier.save(4000, 0)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        with shardkeep.Manager(path, every=10**9) as manager:
            for step in range(5000, 50_000, 10):
                time.sleep(0.01)
                manager.save(step, step)
                if manager.should_stop:
                    return step
        return None

    with contextlib.closing(Job(2, 1)) as job:
        first, second = job.run(train)
        job.run(lambda rank: jax.distributed.shutdown())
        job.fail(
            lambda rank: shardkeep.save(path, 1),
            "jax.distributed.initialize",
            kind=shardkeep.UsageError,
        )
    assert first == second == shardkeep.Manager(path).restore().state


@pytest.mark.long
def test_an_optax_run_that_is_killed_and_preempted_equals_an_unbroken_one(tmp_path):
    from support.servers import wait_for  # the jobs import this file, and need no torch

    def run(root, steps, stop=None):
        def saved():
            return shardkeep.Manager(root).steps()

        before, port = saved(), free_port()
        command = [sys.executable, EXAMPLE, root, f"--steps={steps}", "--every=5", "--processes=2"]
        job = [
            subprocess.Popen(
                [*command, f"--process={n}", f"--coordinator=127.0.0.1:{port}"],
                stdout=subprocess.PIPE,
                text=True,
            )
            for n in range(2)
        ]
        try:
            if stop is not None:
                wait_for(lambda: saved() != before, "a new step")
                job[1].send_signal(stop)
            if stop is signal.SIGKILL:
                return None
            printed = [process.communicate(timeout=120)[0] for process in job]
            assert [process.returncode for process in job] == [0, 0]
            return printed[0].splitlines()[-1]
        finally:
            for process in job:
                process.kill()
                process.communicate()

    run(tmp_path / "broken", 10**6, signal.SIGKILL)
    assert run(tmp_path / "broken", 10**6, signal.SIGTERM).startswith("preempted")
    steps = shardkeep.Manager(tmp_path / "broken").steps()[-1] + 7
    unbroken = run(tmp_path / "whole", steps)
    assert unbroken.startswith("finished")
    assert run(tmp_path / "broken", steps) == unbroken
