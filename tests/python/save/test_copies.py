"""`copies=2`: a second copy of each data file, on another host."""

import shutil
from unittest import mock

import pytest
import torch.distributed as dist

import shardkeep
from shardkeep import DamagedError, StorageError, UsageError
from support.tools import files_in, flip_a_bit, ramp
from support.versions import LARGE, load_version, save_version


def data_files(host):
    return sorted(host.glob("ckpt/data.*/*"))


def save_twice(rank):
    for version in (1, 2):
        save_version("ckpt", version, LARGE, copies=2)


@pytest.mark.parametrize("where", [[0, 1], [0, 1, 2], [0, 0, 1, 1]])
def test_any_one_host_may_be_lost(ranks, hosts, where):
    ranks.run(len(where), save_twice, [hosts[host] for host in where])
    used = hosts[: max(where) + 1]
    assert sorted(file.name for host in used for file in data_files(host)) == sorted(
        [f"{n}.distcp" for n in range(len(where))] * 2
    )
    for lost in used:
        left = [hosts[3] if host == lost else host for host in used]
        assert ranks.run(len(left), lambda _: load_version("ckpt", LARGE), left) == [2] * len(left)


def flip_at(file, share):
    contents = bytearray(file.read_bytes())
    contents[min(int(len(contents) * share), len(contents) - 1)] ^= 1
    file.write_bytes(contents)


DAMAGE = {
    "a block": lambda first, second: flip_a_bit(first),
    "the index": lambda first, second: flip_at(first, 1),
    "the end": lambda first, second: first.write_bytes(first.read_bytes()[:5000]),
    "another block of each": lambda first, second: (flip_at(first, 0.1), flip_at(second, 0.9)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_what_is_damaged_is_read_from_the_other_copy(ranks, hosts, damage):
    ranks.run(2, save_twice, hosts)
    DAMAGE[damage](data_files(hosts[0])[0], data_files(hosts[1])[0])
    before = files_in(hosts[0])
    outcomes = ranks.attempt(3, lambda _: load_version("ckpt", LARGE), hosts)
    assert [outcome.error or outcome.value for outcome in outcomes] == [2] * 3
    for outcome in (outcomes[0], outcomes[2]):  # the third has no file, and asks the first
        assert "rank 0's copy" in outcome.warnings[0]
        assert "0.distcp is damaged" in outcome.warnings[0]
    assert files_in(hosts[0]) == before


def test_a_block_that_is_damaged_in_both_is_an_error(ranks, hosts):
    ranks.run(2, save_twice, hosts)
    for host in hosts[:2]:
        flip_a_bit(data_files(host)[0])
    ranks.fail(
        2, lambda _: load_version("ckpt", LARGE), kind=DamagedError, key="w", directories=hosts
    )


def test_a_shared_directory_has_one_copy_and_says_so(ranks, path):
    ranks.warn(2, lambda _: save_version(path, 1, copies=2), "no second copy")
    assert len(data_files(path.parent)) == 2
    ranks.fail(2, lambda _: save_version(path, 1, copies=3), "copies=", kind=UsageError)


def test_a_manager_resumes_without_one_hosts_disk(ranks, hosts):
    def train(steps):
        with shardkeep.Manager("run", keep=2, copies=2) as manager:
            restored = manager.restore(missing_ok=True)
            for step in steps:
                manager.save(step, {name: ramp(99, start=step) for name in "abc"})
        return restored and (restored.step, restored.state["c"][0].item())

    ranks.run(3, lambda _: train([1, 2, 3]), hosts)
    shutil.rmtree(hosts[0] / "run")
    assert ranks.run(3, lambda _: train([4]), hosts) == [(3, 3)] * 3
    kept = [sorted(step.name for step in host.glob("run/*")) for host in hosts[:3]]
    assert kept == [["step-4"], ["step-3", "step-4"], ["step-3", "step-4"]]


def test_a_copy_that_is_damaged_on_its_way_is_not_committed(ranks, hosts):
    def save(rank):
        real_group = dist.ProcessGroupGloo

        class NoisyGroup:
            """A Gloo group that flips a bit in each large message from rank 0."""

            def __init__(self, *arguments):
                self.real = real_group(*arguments)

            def __getattr__(self, name):
                return getattr(self.real, name)

            def send(self, tensors, *arguments):
                (data,) = tensors
                if rank == 0 and data.nbytes > 10_000:
                    data = data.clone()
                    data[5000] ^= 1
                return self.real.send([data], *arguments)

        with mock.patch.object(dist, "ProcessGroupGloo", NoisyGroup):
            save_version("ckpt", 3, LARGE, copies=2)

    ranks.run(2, save_twice, hosts)
    ranks.fail(2, save, "second copy", kind=StorageError, rank=1, directories=hosts)
    assert ranks.run(1, lambda _: load_version("ckpt", LARGE), hosts[1:]) == [2]
