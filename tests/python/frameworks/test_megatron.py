"""Megatron-Core 0.21's own saves and loads, unchanged but for install()."""

import json
import sys

import pytest

import shardkeep
from shardkeep import ConflictError, DamagedError, UnsupportedError
from support import megatron_jobs as jobs
from support.megatron_jobs import PIPELINE, TENSOR_PARALLEL, is_ours, ours, stock
from support.tools import assert_same, files_in, flip_a_bit, installed, ramp


@pytest.fixture(scope="module")
def first_job(tmp_path_factory):
    """The ranks, and the checkpoint of their first job, which calls install() before the import."""
    path = tmp_path_factory.mktemp("megatron") / "ckpt"

    def work(rank):
        with installed():
            assert "megatron" not in sys.modules
            jobs.save(path, 1, verify_integrity=True)

    with jobs.ranks_with("megatron-apart") as pool:
        pool.run(2, work)
        yield pool, path


@pytest.fixture
def ranks(first_job):
    """Ranks that have imported Megatron already."""
    return first_job[0]


def hashed_files(path):
    return json.loads((path / "integrity.json").read_text())["files"].keys()


def assert_megatron_refuses(outcomes, *facts):
    for outcome in outcomes:
        assert outcome.error_type == "CheckpointingException", outcome.trace or outcome
        assert all(fact in outcome.error for fact in facts), outcome.error


def load_with_cache(path):
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy

    return jobs.load(path, sharded_strategy=TorchDistLoadShardedStrategy(cache_metadata=True))


def test_install_may_come_before_the_import(first_job):
    ranks, path = first_job
    assert is_ours(path)
    assert hashed_files(path) == files_in(path).keys() - {"integrity.json"}
    assert ranks.run(2, ours(jobs.load, path, verify_integrity=True)) == [1, 1]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("layouts", [(TENSOR_PARALLEL, PIPELINE), (PIPELINE, TENSOR_PARALLEL)])
def test_it_reshards_and_stock_megatron_loads_the_result(ranks, path, layouts, strict):
    ranks.run(2, ours(jobs.save, path, 3, layouts[0], strict=strict))
    assert is_ours(path)
    assert ranks.run(2, ours(jobs.load, path, layouts[1], strict=strict)) == [3, 3]
    assert ranks.run(2, stock(jobs.load, path, layouts[1])) == [3, 3]


def test_it_loads_what_stock_megatron_saved(ranks, path):
    ranks.run(2, stock(jobs.save, path, 3, verify_integrity=True))
    assert not is_ours(path)
    assert ranks.run(2, ours(jobs.load, path, verify_integrity=True)) == [3, 3]


def test_the_vocabulary_may_be_padded(ranks, path):
    ranks.run(2, ours(jobs.save, path, 3))
    assert ranks.run(2, ours(jobs.load, path, TENSOR_PARALLEL, rows=8)) == [3, 3]


def test_the_fully_parallel_save_and_the_calls_that_read_the_index(ranks, path):
    def work():
        from megatron.core.dist_checkpointing.strategies import fully_parallel
        from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

        spread = fully_parallel.FullyParallelSaveStrategyWrapper(TorchDistSaveShardedStrategy())
        jobs.save(path, 3, sharded_strategy=spread)
        whole = jobs.checkpointing().load_plain_tensors(str(path))
        assert_same(whole["layers.fc1"], ramp(jobs.LAYERS, 6, 8, start=3))
        return jobs.load(path, strict="raise_all")  # Megatron's own comparison of the keys

    assert ranks.run(2, ours(work)) == [3, 3]
    assert is_ours(path)


@pytest.mark.parametrize("load", [jobs.load, load_with_cache])
def test_a_load_notices_damage_by_itself(ranks, path, load):
    ranks.run(2, ours(jobs.save, path, 3))
    assert ranks.run(2, ours(load, path)) == [3, 3]
    for file in path.glob("data.*/*"):
        norm = ramp(4, start=3).numpy().tobytes()
        file.write_bytes(file.read_bytes().replace(norm, bytes(len(norm))))
    ranks.fail(2, ours(load, path), kind=DamagedError)


@pytest.mark.parametrize("reader", [ours, stock])
def test_the_integrity_check_covers_each_data_file(ranks, path, reader):
    for step in (2, 3):  # the first one's files must not be listed
        ranks.run(2, ours(jobs.save, path, step, verify_integrity=True))
    load = reader(jobs.load, path, verify_integrity=True)
    files = list(path.glob("data.*/*"))
    assert len(files) >= 2
    for file in files:
        flip_a_bit(file)
        assert_megatron_refuses(ranks.attempt(2, load), str(file.relative_to(path)))
        flip_a_bit(file)
    assert ranks.run(2, load) == [3, 3]


def test_a_list_of_hashes_without_the_data_files_is_refused(ranks, path):
    def write_list(rank):
        if rank == 0:
            jobs.checkpointing().validation.save_integrity_manifest(str(path))

    ranks.run(2, ours(jobs.save, path, 3))
    ranks.run(2, write_list)  # after uninstall(), this is Megatron's own function again
    assert not any(name.startswith("data.") for name in hashed_files(path))
    outcomes = ranks.attempt(2, ours(jobs.load, path, verify_integrity=True))
    assert_megatron_refuses(outcomes, "no hash", "load without verify_integrity")
    assert ranks.run(2, ours(jobs.load, path)) == [3, 3]


def test_files_of_an_unfinished_save_do_not_fail_the_integrity_check(ranks, path):
    ranks.run(2, ours(jobs.save, path, 3, verify_integrity=True))
    (leftover := path / f"data.{'9' * 18}-{'a' * 12}").mkdir()
    (leftover / "0.distcp").write_bytes(b"cut short")
    assert ranks.run(2, ours(jobs.load, path, verify_integrity=True)) == [3, 3]


def test_strict_refuses_the_asynchronous_save(ranks, path):
    ranks.run(2, ours(jobs.save, path, 3))
    before = files_in(path)
    save = ours(jobs.save, path, 4, async_sharded_save=True)
    ranks.fail(2, save, "FileSystemWriterAsync", "strict=True", kind=UnsupportedError)
    assert files_in(path) == before


@pytest.mark.long
def test_the_asynchronous_save_warns_and_its_result_loads(ranks, path):
    save = ours(jobs.save, path, 3, strict=False, async_sharded_save=True, verify_integrity=True)
    ranks.warn(2, save, "stock DCP does this save", "FileSystemWriterAsync")
    assert not is_ours(path)
    assert ranks.run(2, ours(jobs.load, path, verify_integrity=True)) == [3, 3]
    ranks.run(2, stock(jobs.save, path, 4, async_sharded_save=True))
    assert ranks.run(2, ours(jobs.load, path)) == [4, 4]


@pytest.mark.long
@pytest.mark.parametrize("load", [jobs.load, load_with_cache])
def test_an_asynchronous_save_over_ours_is_what_loads(ranks, path, load):
    ranks.run(2, ours(jobs.save, path, 3))
    assert ranks.run(2, ours(load, path)) == [3, 3]  # Megatron's cache now has the old index
    ranks.warn(2, ours(jobs.save, path, 4, strict=False, async_sharded_save=True))

    outcomes = ranks.attempt(2, ours(load, path, strict=False))
    assert [outcome.value for outcome in outcomes] == [4, 4], outcomes
    assert all("two checkpoints" in outcome.warnings[0] for outcome in outcomes)
    ranks.fail(2, ours(load, path), "two checkpoints", kind=ConflictError)
    with pytest.raises(ConflictError):
        shardkeep.load(path)
    assert ranks.run(2, stock(jobs.load, path)) == [4, 4]

    ranks.run(2, ours(jobs.save, path, 5))
    assert ranks.run(2, ours(load, path)) == [5, 5]
