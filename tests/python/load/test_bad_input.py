"""Mistakes get a clear error and lose nothing; paths work as people type them."""

import ctypes
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import shardkeep
from shardkeep import (
    CheckpointError,
    DamagedError,
    MismatchError,
    NotFoundError,
    Sharded,
    StorageError,
    UnsupportedError,
    UsageError,
)
from support.tools import files_in, own_mounts, python, ramp

STATE = {"step": 1}


@pytest.mark.parametrize(
    ("typed", "real"),
    [
        ("ckpt", "ckpt"),
        ("./a/b/ckpt/", "a/b/ckpt"),
        (Path("ckpt"), "ckpt"),
        (b"ckpt", "ckpt"),
        ("~/runs/ckpt", "home/runs/ckpt"),
        (Path("~") / "ckpt", "home/ckpt"),
        ("my run/step 1 (best)#?%20", "my run/step 1 (best)#?%20"),
        ("実験/контрольная точка", "実験/контрольная точка"),
        ("12:30/ckpt", "12:30/ckpt"),
        ("latin-\udce9", "latin-\udce9"),
        ("link/../ckpt", "home/ckpt"),
        ("file://{}/a%20b", "a b"),
    ],
    ids=ascii,
)
def test_paths_as_people_type_them(tmp_path, monkeypatch, typed, real):
    (tmp_path / "home/deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to("home/deep")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    typed = typed.format(tmp_path) if isinstance(typed, str) else typed
    with pytest.raises(NotFoundError) as raised:
        shardkeep.load(typed)
    assert raised.value.path == str(tmp_path / real)
    shardkeep.save(typed, STATE)
    assert (tmp_path / real / ".metadata").exists()
    assert shardkeep.load(typed) == dict(shardkeep.open(typed)) == STATE


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("", "empty"),
        ("a\0b", "NUL"),
        (None, "must be a str or a Path"),
        (STATE, "the path comes first"),
        ("gs:/bucket/ckpt", "two slashes; start it with gs://"),
        ("gs:bucket/ckpt", "remains of a URL"),
        (" s3://bucket/ckpt", "remains of a URL"),
        ("runs/gs://bucket/ckpt", "remains of a URL"),
        ("gs://", "not the name of a bucket"),
        ("gs:///ckpt", "not the name of a bucket"),
        ("s3://my bucket/ckpt", "not the name of a bucket"),
        ("s3://bucket/ckpt\n", "line break"),
        ("s3://bucket/a/../../ckpt", "out of its bucket"),
        ("s3://id:secret@bucket/ckpt", r"s3://id:\*\*\*@bucket/ckpt: credentials do not go"),
        ("az://box/ckpt?sv=1&sig=secret", r"sig=\*\*\*: credentials do not go"),
        ("nonsense://bucket/ckpt", "nonsense:// is unknown"),
        ("~nobody-at-all/ckpt", "unknown user"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_paths_that_cannot_work_create_nothing(tmp_path, monkeypatch, typed, complaint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=complaint):
        shardkeep.save(typed, STATE)
    assert list(tmp_path.iterdir()) == []


def test_a_name_that_the_file_system_refuses_creates_nothing(tmp_path):
    with pytest.raises(StorageError, match="too long"):
        shardkeep.save(tmp_path / ("x" * 300), STATE)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("world_size", [1, 2])
def test_two_keys_that_pickle_alike_are_refused(ranks, path, world_size):
    def save(rank):
        shardkeep.save(path, {"table": {float("nan"): rank, float("nan"): 2}})

    ranks.fail(world_size, save, "two keys that pickle alike", kind=shardkeep.UnsupportedError)
    assert not path.exists()


def test_a_missing_path_fails_every_rank(ranks, path):
    ranks.fail(2, lambda _: shardkeep.load(path), str(path), kind=NotFoundError, path=str(path))
    assert not path.exists()


def test_the_parent_of_a_checkpoint_gets_a_hint(tmp_path):
    shardkeep.save(tmp_path / "final", STATE)
    with pytest.raises(NotFoundError, match="final/"):
        shardkeep.load(tmp_path)


@pytest.mark.parametrize("below", ["", "deeper/still"])
def test_a_file_where_a_directory_should_be(ranks, path, below):
    path.write_text("precious notes")
    ranks.fail(
        2, lambda _: shardkeep.save(path / below, STATE), "runs through a file", kind=StorageError
    )
    kind = StorageError if below else DamagedError
    ranks.fail(2, lambda _: shardkeep.load(path / below), kind=kind)
    assert path.read_text() == "precious notes"


def without_privilege(work):
    """Runs `work` on a thread that has dropped root's right to ignore permissions."""
    errors = []

    def run():
        header = (ctypes.c_uint32 * 2)(0x20080522, 0)
        assert ctypes.CDLL(None).capset(header, (ctypes.c_uint32 * 6)()) == 0
        try:
            work()
        except CheckpointError as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]


def test_no_permission_on_one_host(ranks, hosts):
    def save(rank):
        without_privilege(lambda: shardkeep.save("ckpt", {"a": np.ones(9), "b": np.zeros(9)}))

    def load(rank):
        without_privilege(lambda: shardkeep.load("ckpt"))

    ranks.run(2, save, hosts)
    before = [files_in(host) for host in hosts]
    (hosts[1] / "ckpt").chmod(0o555)
    ranks.fail(2, save, "Permission denied", kind=StorageError, rank=1, directories=hosts)
    assert [files_in(host) for host in hosts] == before
    ranks.run(2, load, hosts)
    (hosts[1] / "ckpt").chmod(0)
    ranks.fail(2, load, "Permission denied", kind=StorageError, rank=1, directories=hosts)
    (hosts[1] / "ckpt").chmod(0o755)


FULL_DISK = """
    import os, subprocess, sys
    import numpy as np, torch.distributed as dist, shardkeep

    subprocess.run("mount -t tmpfs -o size=1m tmpfs host1".split(), check=True)
    rendezvous = "file://" + os.path.abspath("rendezvous")
    rank = int(os.fork() == 0)
    os.chdir(f"host{rank}")
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=2)

    def half(size):
        return shardkeep.Sharded((2 * size,), [((rank * size,), np.full(size, rank))])

    shardkeep.save("ckpt", half(2))
    try:
        shardkeep.save("ckpt", half(1 << 20))
    except shardkeep.StorageError as error:
        os.write(1, f"rank={error.rank} {error} {shardkeep.load('ckpt')}\\n".encode())
    shardkeep.save("ckpt", half(1 << 16))  # the failed save gave its space back
    if rank == 0:
        assert os.wait()[1] == 0
"""


def test_a_full_disk_on_one_host(tmp_path, hosts):
    lines = python(FULL_DISK, prefix=own_mounts(), cwd=tmp_path).splitlines()
    lines = [line for line in lines if not line.startswith("[Gloo]")]
    assert len(lines) == 2
    for line in lines:
        assert line.startswith("rank=1 ")
        assert "No space left on device" in line
        assert line.endswith("[0 0 1 1]")


def test_a_shape_mismatch_on_one_rank_changes_nothing_on_any(ranks, path):
    def work(rank):
        target = torch.zeros(2 + rank)
        try:
            shardkeep.load(path, {"w": target})
        finally:
            assert not target.any()

    shardkeep.save(path, {"w": ramp(2)})
    ranks.fail(2, work, "(2,)", "(3,)", kind=MismatchError, key="w")


def test_ranks_that_disagree_on_the_path(ranks, tmp_path):
    ranks.fail(
        2,
        lambda rank: shardkeep.save(tmp_path / f"r{rank}", STATE),
        "r0",
        "r1",
        kind=MismatchError,
        rank=None,
    )
    assert list(tmp_path.iterdir()) == []
    spellings = [f"{tmp_path}/ckpt/", "ckpt"]
    ranks.run(2, lambda rank: shardkeep.save(spellings[rank], STATE), [tmp_path] * 2)


def test_a_bad_argument_or_value_on_one_rank_fails_all(ranks, path):
    ranks.fail(
        2,
        lambda r: shardkeep.save(path, STATE, memory=[1, "1G"][r]),
        "memory=",
        kind=UsageError,
        rank=1,
    )
    ranks.fail(
        2,
        lambda r: shardkeep.save(path, {"x": [0, threading.Lock()][r]}),
        kind=UnsupportedError,
        rank=1,
        key="x",
    )


def cyclic():
    loop = []
    loop.append(loop)
    return loop


def self_containing():
    loop = {}
    loop["again"] = loop
    return loop


def freed():
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(4)
    return tensor


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "kind", "complaint"),
    [
        (lambda: lambda: 0, UnsupportedError, "a function cannot be saved"),
        (lambda: (n for n in "a"), UnsupportedError, "a generator cannot be saved"),
        (cyclic, UnsupportedError, "contains itself"),
        (self_containing, UnsupportedError, "contains itself"),
        (lambda: {ramp(1): 1}, UnsupportedError, "a tensor cannot be a key"),
        (lambda: torch.empty(2, device="meta"), UsageError, "meta device"),
        (freed, UsageError, "freed"),
        (
            lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2,)),
            UnsupportedError,
            "does not come back whole",
        ),
        (lambda: Sharded((2,), []), UsageError, "needs dtype="),
        (lambda: Sharded((2,), [(0, ramp(2))]), UsageError, "an integer for each axis"),
        (lambda: Sharded((2,), [((0,), [1, 2])]), UsageError, "NumPy arrays or torch tensors"),
        (
            lambda: Sharded((2,), [((0,), ramp(1)), ((1,), np.ones(1))]),
            UsageError,
            "differ in dtype",
        ),
        (lambda: Sharded((2,), [((0, 0), ramp(2))]), UsageError, "does not fit"),
        (lambda: Sharded((-2,), [], dtype="int8"), UnsupportedError, "impossible shape"),
        (lambda: Sharded((2**70,), [], dtype="int8"), UsageError, "an integer for each axis"),
        (lambda: Sharded((4,), [((0,), ramp(2))]), MismatchError, "init_process_group"),
    ],
)
def test_an_unsupported_value_is_named_and_the_old_checkpoint_stays(path, make, kind, complaint):
    shardkeep.save(path, STATE)
    before = files_in(path)
    with pytest.raises(kind, match=rf"'outer\.bad.*{complaint}") as raised:
        shardkeep.save(path, {"outer": {"bad": make()}})
    assert raised.value.key.startswith("outer.bad")
    assert files_in(path) == before


@pytest.mark.parametrize(
    "options",
    [{"timeout": 0}, {"timeout": "9"}, {"timeout": float("nan")}, {"memory": -1}, {"group": "all"}],
    ids=str,
)
def test_bad_options_are_named(path, options):
    with pytest.raises(UsageError, match=f"{next(iter(options))}="):
        shardkeep.save(path, STATE, **options)


@pytest.mark.parametrize(
    "options", [{"per_rank": "first"}, {"prefer": "x"}, {"allow": [3]}], ids=str
)
def test_bad_load_options_are_named(path, options):
    shardkeep.save(path, STATE, timeout=float("inf"), memory=1e9)
    with pytest.raises(UsageError, match=f"{next(iter(options))}="):
        shardkeep.load(path, **options)
