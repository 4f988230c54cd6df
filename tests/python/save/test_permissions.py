"""A save never lets anyone read a checkpoint who could not read the one that it replaces."""

import os

import pytest
import torch
import torch.distributed.checkpoint as stock

import shardkeep
from support.versions import LARGE, save_version


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes_in(directory):
    return {file.stat().st_mode & 0o777 for file in directory.rglob("*") if file.is_file()}


def chmod(directory, pattern, mode):
    files = list(directory.glob(pattern))
    assert files
    for file in files:
        file.chmod(mode)


@pytest.mark.parametrize(
    ("pattern", "mode", "expected"),
    [
        ("data.*/*", 0o644, 0o644),
        ("data.*/*", 0o600, 0o600),
        ("data.*/*", 0o440, 0o640),
        ("data.*", 0o700, 0o600),
        ("manifest*", 0o600, 0o600),
        (".metadata", 0o600, 0o600),
    ],
)
def test_a_checkpoint_stays_as_private_as_it_was(path, pattern, mode, expected):
    shardkeep.save(path, {"weight": torch.ones(3)})
    chmod(path, pattern, mode)
    for _ in range(2):
        shardkeep.async_save(path, {"weight": torch.zeros(3)}).result()
        assert modes_in(path) == {expected}


def test_stocks_checkpoint_stays_private(path):
    stock.save({"weight": torch.ones(3)}, checkpoint_id=path)
    chmod(path, "*.distcp", 0o600)
    shardkeep.save(path, {"weight": torch.zeros(3)})
    assert modes_in(path) == {0o600}


def test_a_step_that_a_drain_replaces_stays_private(tmp_path):
    with shardkeep.Manager(tmp_path / "run", local=tmp_path / "local") as manager:
        manager.save(1, {"weight": torch.ones(3)})
        manager.drain()
        chmod(tmp_path / "run/step-1", "data.*/*", 0o600)
        manager.save(1, {"weight": torch.zeros(3)})
    assert modes_in(tmp_path / "run/step-1") == {0o600}
    assert not shardkeep.load(tmp_path / "run")["weight"].any()


def test_second_copies_on_other_hosts_stay_private(ranks, hosts):
    def save(rank):
        save_version("ckpt", 1, LARGE, copies=2)

    directories = hosts[:2]
    ranks.run(2, save, directories)
    chmod(directories[1], "ckpt/manifest*", 0o600)
    ranks.run(2, save, directories)
    assert [modes_in(host) for host in directories] == [{0o600}] * 2
