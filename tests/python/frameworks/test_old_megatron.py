"""Megatron-Core 0.16 under install(): its saves go round shardkeep, and its loads do not."""

import pytest
import torch.distributed.checkpoint as dcp

from shardkeep import ConflictError, DamagedError, UnsupportedError
from support import megatron_jobs as jobs
from support.megatron_jobs import ours, stock
from support.tools import files_in, installed, ramp

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def ranks():
    with jobs.ranks_with("megatron-old-apart") as pool:
        yield pool


def test_a_save_warns_and_its_result_loads(ranks, path):
    save = ours(jobs.save, path, 3, strict=False)
    ranks.warn(2, save, "stock DCP does this save", "FileSystemWriterAsync")
    assert ranks.run(2, ours(jobs.load, path)) == [3, 3]
    assert ranks.run(2, stock(jobs.load, path)) == [3, 3]


def test_a_load_notices_damage(ranks, path):
    ranks.run(2, stock(jobs.save, path, 3))
    norm = ramp(4, start=3).numpy().tobytes()
    for file in path.glob("*.distcp"):
        file.write_bytes(file.read_bytes().replace(norm, bytes(len(norm))))
    ranks.fail(2, ours(jobs.load, path), kind=DamagedError)


def test_strict_refuses_a_save_before_the_common_state_is_overwritten(ranks, path):
    ranks.run(2, stock(jobs.save, path, 3))
    before = files_in(path)
    ranks.fail(2, ours(jobs.save, path, 4), "Megatron", "strict=True", kind=UnsupportedError)
    assert files_in(path) == before


def test_a_save_over_ours_is_what_loads(ranks, path):
    with installed():
        dcp.save({"norm": ramp(4, start=3)}, checkpoint_id=path)
    ranks.warn(2, ours(jobs.save, path, 4, strict=False), "FileSystemWriterAsync")
    assert ranks.warn(2, ours(jobs.load, path, strict=False), "two checkpoints") == [4, 4]
    ranks.fail(2, ours(jobs.load, path), "two checkpoints", kind=ConflictError)
