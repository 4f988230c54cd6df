"""Server-side copies of unchanged tensors, and a local tier in front of a bucket."""

import threading
import time
import warnings

import pytest

import shardkeep
from support.frozen_job import BASE_BYTES, assert_at, restored_step, save_steps, state_at
from support.gcs_test_server import HttpError
from support.servers import BUCKET


def test_the_server_copies_a_frozen_base(url):
    with shardkeep.Manager(url, keep=1) as manager:
        first, *later = save_steps(manager, range(3))
    assert first.bytes > BASE_BYTES
    assert all(one.bytes < BASE_BYTES / 50 < BASE_BYTES < one.reused_bytes for one in later)
    assert_at(shardkeep.load(url), 2)


def test_a_refused_copy_or_a_replaced_object_is_written_instead(gcs, gs_url):
    def refuse_copies(request):
        if "x-goog-copy-source" in request.headers:
            raise HttpError(403, "no copies")

    with shardkeep.Manager(gs_url, keep=1) as manager:
        save_steps(manager, [0])
        gcs.before = refuse_copies
        assert save_steps(manager, [1])[0].bytes > BASE_BYTES
        gcs.calm()
        base = max(gcs.buckets[BUCKET].values(), key=lambda blob: len(blob.data))
        base.data, base.generation = bytes(len(base.data)), base.generation + 1
        with pytest.warns(match="has changed since it was saved"):
            assert save_steps(manager, [2])[0].bytes > BASE_BYTES
        assert restored_step(manager) == 2


def test_a_silent_bucket_stalls_no_save_and_then_gets_the_newest_step(gcs, gs_url, tmp_path):
    is_back = threading.Event()
    with shardkeep.Manager(gs_url, keep=9, keep_every=3, local=tmp_path / "local") as manager:
        gcs.before = lambda request: is_back.wait(60)
        save_steps(manager, range(1, 9))
        assert manager.drained_step() is None
        assert manager.latest_step() == 8
        is_back.set()
    assert shardkeep.Manager(gs_url).steps() == [1, 3, 6, 8]
    uploads = [one for one in gcs.seen if one.method == "PUT" and one.sent > BASE_BYTES]
    assert len(uploads) == 1

    gcs.calm()
    with shardkeep.Manager(gs_url, local=tmp_path / "local") as manager:
        assert restored_step(manager) == 8
    assert not [one for one in gcs.seen if one.name.endswith(".distcp")]


def test_close_raises_if_the_bucket_stays_away(gcs, gs_url, tmp_path):
    def fail(request):
        raise HttpError(503, "unavailable")

    manager = shardkeep.Manager(gs_url, local=tmp_path / "local", timeout=1)
    gcs.before = fail
    manager.save(1, state_at(1))
    start = time.monotonic()
    with pytest.raises(shardkeep.CheckpointError, match=r"step 1 is only in the local tier.*503"):
        manager.close()
    assert time.monotonic() - start > 0.5  # it has kept trying
    gcs.calm()
    with shardkeep.Manager(gs_url, local=tmp_path / "local") as manager:
        assert restored_step(manager) == 1
    assert_at(shardkeep.load(gs_url), 1)


@pytest.mark.parametrize("mounts", [()], indirect=True)
def test_hosts_drain_through_gcsfuse_which_writes_every_file(ranks, mounts, tmp_path):
    def train(rank):
        with shardkeep.Manager("run", keep=1, local=tmp_path / f"local{rank}") as manager:
            save_steps(manager, range(3))

    def resume_on_a_new_host(rank):
        with shardkeep.Manager("run", keep=1, local=tmp_path / f"local{rank + 1}") as manager:
            return restored_step(manager)

    ranks.run(2, train, mounts)
    assert ranks.run(2, resume_on_a_new_host, mounts) == [2, 2]
    with shardkeep.Manager(mounts[0] / "plain") as manager:
        assert [one.reused_bytes for one in save_steps(manager, range(3))] == [0] * 3


@pytest.mark.parametrize("mounts", [()], indirect=True)
def test_a_mount_that_hangs_is_an_error_too(gcs, mounts, tmp_path):
    is_back = threading.Event()
    manager = shardkeep.Manager(mounts[0] / "run", local=tmp_path / "local", timeout=1)
    gcs.before = lambda request: is_back.wait(60)
    try:
        save_steps(manager, [1, 2])
        with pytest.raises(shardkeep.TimedOutError, match="has not returned for"):
            manager.close()
    finally:
        is_back.set()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*keeps trying")
        manager.close()
    assert_at(shardkeep.load(mounts[1] / "run"), 2)
