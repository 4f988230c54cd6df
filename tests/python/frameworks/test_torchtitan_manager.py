"""shardkeep.torchtitan's manager, beside torchtitan's own, on real ranks."""

import dataclasses
import os
import shutil
import signal
import types
import warnings

import pytest
import torch
import torch.distributed as dist

import shardkeep
from frozen.surface import pinned
from support.docs import snippets
from support.titan_job import Job, run, steps_in
from support.tools import assert_same, files_in, python, require_package


@pytest.fixture(autouse=True)
def _needs_torchtitan():
    require_package("torchtitan")


@pytest.fixture
def job(ranks, tmp_path):
    """Runs one job, and returns rank 0's last state."""
    return lambda until=0, size=2, folder=tmp_path, **options: ranks.run(
        size, lambda rank: run(folder, until, **options)
    )[0]


@pytest.fixture(scope="module")
def unbroken(ranks, tmp_path_factory):
    """The state after each step of a job that neither saves nor loads."""
    require_package("torchtitan")
    folder = tmp_path_factory.mktemp("unbroken")

    def train(rank):
        with Job(folder, stock=True, load_only=True) as job:
            return [job.train(step) or job.state() for step in range(8)]

    return ranks.run(2, train)[0]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "checkpoint"


def die_together():
    try:
        dist.barrier()
    finally:  # another rank may be dead already
        os.kill(os.getpid(), signal.SIGKILL)


def damage(file):
    file.write_bytes(bytes(file.stat().st_size))


@pytest.mark.parametrize("mode", ["disabled", "async", "async_with_pinned_mem"])
def test_it_resumes_exactly_in_each_mode(job, unbroken, root, mode):
    options = {"async_mode": mode, "interval": 2, "keep_latest_k": 2}
    job(5, enable_first_step_checkpoint=True, **options | {"keep_latest_k": 0})
    assert steps_in(root) == [1, 2, 4]
    assert_same(job(7, seed=1, **options), unbroken[7])
    assert steps_in(root) == [4, 6]


def test_a_run_moves_from_the_stock_manager_and_back(job, unbroken, root):
    job(2, stock=True)
    before = files_in(root)
    assert_same(job(5, seed=1, keep_latest_k=2), unbroken[5])
    assert steps_in(root) == [1, 2, 4, 5]
    assert before.items() <= files_in(root).items()
    assert_same(job(6, seed=2, stock=True), unbroken[6])
    assert_same(job(7, seed=3), unbroken[7])


@pytest.mark.parametrize("stock", [False, pytest.param(True, marks=pytest.mark.long)])
def test_another_world_size(ranks, job, unbroken, tmp_path, stock):
    job(2, stock=stock)
    ranks.fail(3, lambda rank: run(tmp_path), "exclude_from_loading=['dataloader']")
    for size in (1, 3):
        assert_same(job(size=size, seed=1, exclude_from_loading=["dataloader"]), unbroken[2])


@pytest.mark.parametrize("tiered", [False, pytest.param(True, marks=pytest.mark.long)])
def test_frozen_weights_are_written_once(ranks, job, tmp_path, root, tiered):
    options = {"frozen": True, "local": str(tmp_path / "fast") if tiered else None}

    def train(rank):
        with Job(tmp_path, **options) as job:
            job.train(6)
            return job.manager.save_future.result(), job.state()

    report, state = ranks.run(2, train)[0]
    frozen_bytes = state["model"]["1.weight"].nbytes
    assert report.reused_bytes >= frozen_bytes > 5 * report.bytes
    if not tiered:  # a drain may skip steps
        files = [file.stat() for file in root.glob("step-6/data.*/*")]
        assert sum(file.st_size for file in files if file.st_nlink > 1) >= frozen_bytes
    assert_same(job(frozen=True, seed=1, stock=True), state)


def test_steps_go_to_the_local_tier_and_come_from_it(ranks, job, unbroken, tmp_path, root):
    options = {"interval": 100, "local": str(tmp_path / "fast"), "local_every": 1}

    def train(rank):
        with Job(tmp_path, **options) as job:
            job.train(3)
            seen = steps_in(root)
            dist.barrier()
            return seen

    assert ranks.run(2, train)[0] == []
    assert (steps_in(root), steps_in(tmp_path / "fast")) == ([3], [2, 3])
    assert_same(job(seed=1, stock=True), unbroken[3])
    for file in root.glob("step-3/data.*/*"):
        damage(file)
    assert_same(job(4, seed=1, **options), unbroken[4])


@pytest.mark.long
def test_a_killed_job_resumes_from_the_local_tier(ranks, unbroken, tmp_path, root):
    hosts = [tmp_path / "host0", tmp_path / "host1"]
    for host in hosts:
        host.mkdir()
    options = {"interval": 100, "local": "fast", "local_every": 1, "copies": 2}

    def train_and_die(rank):
        Job(tmp_path, **options).train(3)
        die_together()

    outcomes = ranks.attempt(2, train_and_die, hosts)
    assert [outcome.error for outcome in outcomes] == ["died", "died"]
    assert (steps_in(root), steps_in(hosts[1] / "fast")) == ([], [2, 3])
    shutil.rmtree(hosts[1] / "fast")

    def resume(rank):
        with Job(tmp_path, seed=1, **options) as job:
            assert job.progress.step == 3
            job.train(5)
            return job.state()

    assert_same(ranks.run(2, resume, hosts)[0], unbroken[5])
    assert 5 in steps_in(root)


def test_a_signal_saves_the_step_and_ends_the_job(ranks, job, unbroken, tmp_path, root):
    def train(rank):
        with Job(tmp_path, interval=100) as job:
            job.train(2)
            if rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            with pytest.raises(SystemExit, match="143"):
                job.train(7)
            return job.progress.step

    first, second = ranks.run(2, train)
    assert [first] == [second] == steps_in(root)
    assert_same(job(7, seed=1), unbroken[7])


def test_the_last_step_has_only_the_model(ranks, job, unbroken, tmp_path, root):
    job(3, is_last=True, interval=2, export_dtype="bfloat16", async_mode="async")
    rounded = {name: one.bfloat16() for name, one in unbroken[3]["model"].items()}
    assert_same(shardkeep.load(root / "step-3"), rounded)
    ranks.fail(2, lambda rank: run(tmp_path), "step 3 has only the model", "load_step")

    for stock in (False, True):
        path = str(root / "step-3")
        state = job(folder=tmp_path / "next", seed=1, initial_load_path=path, stock=stock)
        assert_same(state["model"], {name: one.float() for name, one in rounded.items()})
        assert state["step"] == 0

    assert_same(job(3, is_last=True, load_step=2, last_save_model_only=False), unbroken[3])
    assert_same(job(5, seed=1), unbroken[5])


def test_a_seed_checkpoint(ranks, job, unbroken, tmp_path):
    def make_seed(rank):
        with Job(tmp_path) as job:
            assert not job.has_loaded
            assert job.manager.save(0, last_step=True)

    ranks.run(1, make_seed)
    assert_same(job(2, seed=1), unbroken[2])


@pytest.mark.long
def test_a_run_that_has_lost_its_local_steps_goes_back_to_its_seed(ranks, unbroken, tmp_path):
    options = {"interval": 100, "local": str(tmp_path / "fast"), "local_every": 1}

    def make_seed(rank):
        with Job(tmp_path) as job:
            job.manager.save(0, last_step=True)

    def train_and_die(rank):
        Job(tmp_path, **options).__enter__().train(2)
        die_together()

    ranks.run(1, make_seed)
    assert [outcome.error for outcome in ranks.attempt(2, train_and_die)] == ["died", "died"]
    for file in tmp_path.glob("fast/step-*/data.*/*"):
        damage(file)
    outcome = ranks.attempt(2, lambda rank: run(tmp_path, 3, seed=1, **options))[0]
    assert outcome.error is None, outcome.trace
    assert "seed checkpoint" in "".join(outcome.warnings)
    assert_same(outcome.value, unbroken[3])


@pytest.mark.long
def test_a_rank_that_fails_alone_does_not_wait_long_for_a_drain(ranks, tmp_path):
    def train(rank):
        job = Job(tmp_path, interval=100, local=str(tmp_path / "fast"), local_every=1, signals=())
        job.train(1)
        if rank == 1:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("shardkeep._manager.exit_drain._MEETING_SECONDS", 1.0)
                try:
                    raise ValueError("out of memory")
                except ValueError:  # as torchtitan's main function does
                    job.manager.close()
            (tmp_path / "closed").touch()
        die_together()

    ranks.attempt(2, train)
    assert (tmp_path / "closed").exists()


def test_the_initial_checkpoint_is_only_for_a_new_run(job, unbroken, tmp_path, root):
    job(2)
    options = {"folder": tmp_path / "next", "seed": 1, "initial_load_path": str(root / "step-1")}
    started = job(**options)
    assert_same((started["step"], started["model"]), (0, unbroken[1]["model"]))
    assert_same(list(started["ema"].values()), list(started["model"].values()))
    assert_same(job(3, initial_load_model_only=False, **options), unbroken[3])
    assert_same(job(**options), unbroken[3])


def test_excluded_objects_stay_as_they_are(job, unbroken):
    job(2)
    state = job(seed=1, exclude_from_loading=["optimizer", "lr_scheduler", "ema"])
    assert_same(state["model"], unbroken[2]["model"])
    assert (state["step"], state["schedule"]) == (2, {"last_epoch": 0})
    assert not any(one.any() for one in state["optimizer"].values())
    assert_same(list(state["ema"].values()), list(state["model"].values()))


def test_load_only_changes_nothing(job, unbroken, tmp_path, root):
    job(1, load_only=True)
    assert list(tmp_path.iterdir()) == []
    job(3)
    before = files_in(root)
    assert_same(job(5, is_last=True, seed=1, load_only=True, load_step=1), unbroken[5])
    assert files_in(root) == before


def export(ranks, folder, until, **options):
    """Runs a job to its Hugging Face export. Returns rank 0's warnings."""
    options |= {"is_last": True, "last_save_in_hf": True}
    outcome = ranks.attempt(2, lambda rank: run(folder, until, **options))[0]
    assert outcome.error is None, outcome.trace
    return "".join(outcome.warnings)


def as_exported(weights, dtype=torch.float32):
    return {f"model.{name}": one.t().to(dtype) for name, one in weights.items()}


def test_to_hugging_face_and_back(ranks, job, unbroken, tmp_path, root):
    from safetensors.torch import load_file

    assert "config.json" in export(ranks, tmp_path, 2, export_dtype="float16")
    weights = unbroken[2]["model"]
    assert_same(load_file(root / "step-2/model.safetensors"), as_exported(weights, torch.float16))
    for stock in (False, True):
        options = {"initial_load_path": str(root / "step-2"), "initial_load_in_hf": True}
        state = job(folder=tmp_path / "next", stock=stock, seed=1, **options)
        assert_same(state["model"], {name: one.half().float() for name, one in weights.items()})

    export(ranks, tmp_path, 2)  # the same job again resumes from step 1
    assert_same(load_file(root / "step-2/model.safetensors"), as_exported(weights))
    assert_same(job(4, seed=1), unbroken[4])
    assert_same(job(seed=1, load_step=2), unbroken[2])


@pytest.mark.long
@pytest.mark.parametrize("is_last", [False, True])
def test_an_export_harms_nothing_of_the_stock_manager(
    ranks, job, unbroken, tmp_path, root, is_last
):
    job(2, stock=True, is_last=is_last, last_save_in_hf=True)
    before = files_in(root / "step-2")
    assert "step-2-hf" in export(ranks, tmp_path, 2, load_step=1)
    assert files_in(root / "step-2") == before
    assert_same(shardkeep.load(root / "step-2-hf"), as_exported(unbroken[2]["model"]))


@pytest.mark.long
def test_a_failed_export_keeps_the_result(ranks, job, unbroken, tmp_path, root):
    job(2, stock=True)
    (root / "step-2-hf").write_text("in the way")
    options = {"is_last": True, "last_save_in_hf": True, "load_step": 1}
    ranks.fail(2, lambda rank: run(tmp_path, 2, **options), "step 2 was saved as a checkpoint")
    assert any(root.glob("step-2/manifest.*"))
    assert_same(job(seed=1), unbroken[2])


@pytest.mark.long
@pytest.mark.parametrize("tiered", [False, True])
def test_exempt_steps_stay(ranks, unbroken, tmp_path, root, tiered):
    def train(until, **options):
        from torchtitan.config import Function

        exempt = Function.Config(fn=lambda step: step in (1, 3))
        local = str(tmp_path / "fast") if tiered else None
        options |= {"keep_latest_k": 2, "async_mode": "async", "local": local}
        return run(tmp_path, until, purge_exempt=exempt, **options)

    ranks.run(2, lambda rank: train(3))  # it ends before it has pinned step 3
    ranks.run(2, lambda rank: (train(6), train(7)))
    assert steps_in(root) == [1, 3, 6, 7]
    assert_same(ranks.run(2, lambda rank: train(4, seed=1, load_step=1))[0], unbroken[4])


@pytest.mark.long
@pytest.mark.parametrize("stock", [False, True])
def test_a_rollback_holds_for_the_next_restart(job, unbroken, root, stock):
    job(4, stock=stock)
    before = files_in(root / "step-4")
    job(3, load_step=1, interval=3, exclude_from_loading=["dataloader"])
    other_line = job(seed=1)
    assert other_line["step"] == 3
    assert not torch.equal(other_line["model"]["0.bias"], unbroken[3]["model"]["0.bias"])
    assert_same(job(seed=1, stock=True, load_step=3), other_line)
    assert files_in(root / "step-4") == before


@pytest.mark.long
def test_the_stock_manager_was_killed_in_a_save(job, unbroken, root):
    job(3, stock=True)
    (root / "step-3/.metadata").unlink()
    assert_same(job(4, seed=1), unbroken[4])
    assert_same(job(seed=1, load_step=3), unbroken[3])


@pytest.mark.long
def test_a_damaged_step_is_passed_over_only_on_request(ranks, job, unbroken, tmp_path, root):
    job(2)
    damage(max(root.glob("step-2/data.*/*"), key=lambda file: file.stat().st_size))
    facts = ("load_options", "fall_back")
    ranks.fail(2, lambda rank: run(tmp_path), *facts, kind=shardkeep.DamagedError)
    options = {"seed": 1, "load_options": {"fall_back": True}}
    assert_same(ranks.warn(2, lambda rank: run(tmp_path, 3, **options), "step 1")[0], unbroken[3])


@pytest.mark.long
def test_a_failed_background_save_is_raised(ranks, tmp_path):
    from support.tools import full_disk

    def train(rank):
        with full_disk(rank == 1):
            run(tmp_path, 1, async_mode="async")

    ranks.fail(2, train, kind=shardkeep.StorageError)


@pytest.mark.long
def test_the_weights_of_quantized_training_are_saved_plain(ranks, job, tmp_path, root):
    def save(rank):  # such a layer computes only on a GPU
        with Job(tmp_path, wrapped=True) as job:
            job.manager.save(1)
            return job.state()

    saved = ranks.run(2, save)[0]
    for options in ({"wrapped": True}, {"wrapped": True, "stock": True}, {"size": 3}):
        assert_same(job(seed=1, exclude_from_loading=["dataloader"], **options), saved)


@pytest.mark.long
@pytest.mark.parametrize("stock", [False, True])
def test_pipeline_stages(ranks, job, tmp_path, root, stock):
    def save(rank):
        with Job(tmp_path, stock=stock, layers=[[0], [1, 2]][rank]) as job:
            for parameter in job.model.parameters():
                parameter.grad = parameter.detach().clone()
            job.optimizers.step()
            job.manager.save(1)
            return job.state()

    def load_and_export(rank):
        options = {"seed": 1, "last_save_in_hf": True, "layers": [[0, 1], [2]][rank]}
        with Job(tmp_path, **options) as job, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*config.json")
            job.manager.save(2, last_step=True)
            return job.state()

    def joined(states):
        return {name: states[0][name] | states[1][name] for name in ("model", "optimizer", "ema")}

    saved = joined(ranks.run(2, save))
    assert_same(joined(ranks.run(2, load_and_export)), saved)
    assert_same(shardkeep.load(root / "step-2"), as_exported(saved["model"]))
    assert_same(joined([job(seed=1)] * 2), saved)


@pytest.mark.long
@pytest.mark.parametrize("stock", [False, True])
def test_a_step_must_have_the_state_of_each_trained_weight(ranks, job, tmp_path, stock):
    job(1, frozen=True, stock=stock)
    ranks.fail(2, lambda rank: run(tmp_path), "1.weight", kind=shardkeep.MismatchError)


@pytest.mark.long
def test_an_initial_checkpoint_must_cover_the_model(ranks, unbroken, tmp_path):
    weights = unbroken[1]["model"]
    shardkeep.save(tmp_path / "more", weights | {"3.weight": torch.ones(2)})
    shardkeep.save(tmp_path / "less", {k: v for k, v in weights.items() if k != "2.bias"})

    def start(name):
        return lambda rank: run(tmp_path, initial_load_path=str(tmp_path / name))

    assert_same(ranks.warn(2, start("more"), "'3.weight'")[0]["model"], weights)
    ranks.fail(2, start("less"), "2.bias", kind=shardkeep.MismatchError)


@pytest.mark.parametrize(
    ("options", "kind", "fact"),
    [
        ({"load_step": 5}, shardkeep.NotFoundError, "step 5"),
        ({"initial_load_path": "/no/such/step"}, shardkeep.NotFoundError, "/no/such/step"),
        ({"initial_load_in_hf": True}, shardkeep.UsageError, "hf_assets_path"),
        ({"async_mode": "soon"}, shardkeep.UsageError, "async_mode"),
        ({"export_dtype": "int8"}, shardkeep.UsageError, "export_dtype"),
        ({"local_every": 1}, shardkeep.UsageError, "local="),
        ({"local": "fast", "load_only": True}, shardkeep.UsageError, "load_only"),
        ({"load_options": {"step": 1}}, shardkeep.UsageError, "'step'"),
    ],
)
def test_bad_options_are_refused_by_name(ranks, tmp_path, options, kind, fact):
    ranks.fail(1, lambda rank: run(tmp_path, **options), fact, kind=kind)


@pytest.mark.long
def test_the_fake_backend_is_refused(tmp_path):
    code = """
        import pytest, torch.distributed as dist, shardkeep, shardkeep.torchtitan
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        parts = dict.fromkeys(["optimizers", "lr_schedulers", "ema", "sd_adapter"])
        with pytest.raises(shardkeep.UnsupportedError) as refusal:
            shardkeep.torchtitan.CheckpointManager.Config().build(
                model_parts=[], extra_states={}, **parts
            )
        print(refusal.value)
    """
    assert "checkpointer=None" in python(code, cwd=tmp_path)


def test_no_option_of_torchtitan_is_ignored(ranks):
    def check(rank):
        from torchtitan.components.checkpointer import CheckpointManager as Stock

        from shardkeep._trainers import torchtitan_config
        from shardkeep.torchtitan import CheckpointManager

        Config = CheckpointManager.Config
        assert Stock.Config().to_dict().items() <= Config().to_dict().items()
        assert Config.like(Stock.Config(interval=7), copies=2) == Config(interval=7, copies=2)
        richer = dataclasses.make_dataclass("Richer", [("novel", int, 0)], bases=(Stock.Config,))
        with pytest.raises(shardkeep.UnsupportedError, match="novel"):
            Config.like(richer())
        with pytest.MonkeyPatch.context() as patch:  # as if a later release had added `interval`
            patch.setattr(
                torchtitan_config, "_HONOURED", torchtitan_config._HONOURED - {"interval"}
            )
            with pytest.raises(shardkeep.UnsupportedError, match="interval"):
                Config(interval=7)

        parts = dict.fromkeys(["optimizers", "lr_schedulers", "ema", "sd_adapter"])
        parts |= {"model_parts": [], "extra_states": {}}
        with pytest.raises(shardkeep.UnsupportedError, match="ft_manager"):
            Config().build(ft_manager=object(), **parts)
        with pytest.raises(shardkeep.UsageError, match="last_save_in_hf"):
            Config(last_save_in_hf=True).build(**parts)

    ranks.run(1, check)


def test_the_lines_of_the_guide(ranks):
    (lines,) = [code for code in snippets("use-a-trainer.md") if "torchtitan" in code]

    def follow(rank):
        recipe = types.SimpleNamespace()
        exec(lines, {"config": recipe})
        return recipe.checkpointer._owner.__module__, recipe.checkpointer.local_every

    assert ranks.run(1, follow) == [("shardkeep.torchtitan", 20)]


def test_the_public_names_stay(ranks):
    def names(rank):
        import shardkeep.torchtitan
        from frozen.surface import members

        manager = shardkeep.torchtitan.CheckpointManager
        yield from (f"shardkeep.torchtitan.{name}" for name in shardkeep.torchtitan.__all__)
        yield from (one for one in members("CheckpointManager", manager) if ".Config" not in one)
        yield from members("CheckpointManager.Config", manager.Config)

    assert ranks.run(1, lambda rank: list(names(rank)))[0] == pinned("torchtitan_names.txt")
