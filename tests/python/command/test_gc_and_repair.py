"""gc and repair, which change what is stored."""

import shutil
import subprocess
import sys
import time

import torch.distributed.checkpoint as dcp

import shardkeep
from support.command import flip, flip_element, refused, report, run
from support.tools import assert_same, files_in, ramp

WEIGHT = ramp(300, 400)


def dead_save(path, hours_ago, *files):
    directory = path / f"data.{int((time.time() - 3600 * hours_ago) * 1e6):018}-{'a' * 12}"
    directory.mkdir(parents=True)
    for name in files or ["0.distcp"]:
        (directory / name).write_bytes(b"12345")
    return directory


def fates(*arguments):
    return {one["path"]: one["spared"] for one in report("gc", *arguments)["leftovers"]}


def test_gc_shows_first_deletes_on_a_flag_and_spares_what_may_be_in_flight(path):
    shardkeep.save(path, {"w": WEIGHT})
    (path / "notes.txt").write_text("mine")
    whole = files_in(path)
    old, young = dead_save(path, 30), dead_save(path, -0.01)
    found = fates(path)
    assert (found[str(old)], "in flight" in found[str(young)]) == (None, True)
    assert "--delete would free 5 B" in run("gc", path).out
    assert old.exists()
    fates(path, "--delete")
    assert (old.exists(), young.exists()) == (False, True)
    fates(path, "--delete", "--older-than", "0")
    assert files_in(path) == whole
    assert "no leftovers" in run("gc", path).out


def test_gc_clears_a_killed_save_under_a_managers_root_and_nothing_else(path, tmp_path):
    with shardkeep.Manager(path) as manager:
        manager.save(1, {"w": WEIGHT})
    outside = dead_save(tmp_path / "elsewhere", 30)
    (path / "step-3").symlink_to(outside.parent)
    dead_save(path / "unrelated", 30)
    before = files_in(path)
    code = f"""
import os, resource, signal, numpy, shardkeep
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
shardkeep.save({str(path / "step-2")!r}, numpy.zeros(1000))"""
    assert subprocess.run([sys.executable, "-B", "-c", code]).returncode < 0
    assert list(fates(path, "--delete", "--older-than", "0").values()) == [None]
    assert files_in(path) == before
    assert (outside.exists(), (path / "step-2").exists()) == (True, False)


def test_gc_never_takes_a_checkpoint_for_garbage(saved, private):
    everything = ("--delete", "--older-than", "0")
    own = saved / "shardkeep"
    flip(next(own.glob("manifest.*")), 40)
    (saved / "dcp/.metadata").unlink()
    parts = private()
    for name in (*parts[1].glob("manifest.*"), parts[1] / ".metadata"):
        name.unlink()  # as after a crash between the commit and its spread
    before = files_in(saved), files_in(parts[1])
    assert "committed" in next(iter(fates(own, *everything).values()))
    assert "another host" in next(iter(fates(saved / "dcp", *everything).values()))
    assert "rank 0" in next(iter(fates(parts[1], *everything).values()))
    assert fates(*parts, *everything) == {}
    assert (files_in(saved), files_in(parts[1])) == before
    (own / ".metadata").unlink()
    assert "damaged" in next(iter(fates(own, *everything).values()))


def test_gc_needs_a_sign_that_it_sees_all_hosts(private, path):
    parts = private(copies=2)
    for name in (*parts[1].glob("manifest.*"), parts[1] / ".metadata"):
        name.unlink()
    dead = dead_save(path, 30, "1.distcp")
    for place in (parts[1], path):
        assert "--all-hosts" in next(iter(fates(place, "--delete", "--older-than", "0").values()))
    assert fates(path, "--delete", "--all-hosts") == {str(dead): None}
    assert not dead.exists()
    refused("gc", path.parent, saying=["very path"])


def test_repair_never_goes_back_to_an_earlier_save(path, tmp_path):
    shardkeep.save(path, {"w": WEIGHT})
    whole = files_in(path)
    flip(path / ".metadata", 22)  # in the id
    report("repair", path)
    assert files_in(path) == whole
    shardkeep.save(tmp_path / "later", {"w": WEIGHT + 1})
    shutil.copy(tmp_path / "later/.metadata", path)
    refused("repair", path, saying=["no good copy of manifest"])
    report("repair", path, "--from", tmp_path / "later")
    assert_same(shardkeep.load(path), {"w": WEIGHT + 1})


def test_two_checkpoints_are_not_taken_for_an_old_and_a_new_one(path):
    for step in (1, 2):
        shardkeep.save(path / f"step-{step}", {"w": WEIGHT})
    before = files_in(path)
    refused(
        "gc", *path.iterdir(), "--delete", "--older-than", "0", saying=["one checkpoint at a time"]
    )
    refused("repair", *path.iterdir(), saying=["one checkpoint at a time"])
    assert files_in(path) == before


def test_gc_removes_a_replaced_save_only_while_its_successor_is_whole(path, tmp_path):
    shardkeep.save(path, {"w": WEIGHT})
    old = shutil.copytree(path, tmp_path / "old", ignore=shutil.ignore_patterns(".metadata"))
    shardkeep.save(path, {"w": WEIGHT + 1})
    new, file = files_in(path), next(path.glob("data.*/*"))
    shutil.copytree(old, path, dirs_exist_ok=True)
    assert "copied back" in next(iter(fates(path, "--delete", "--older-than", "0").values()))
    (path / file.parent.name.replace("data", "replacing")).touch()  # as a killed save leaves it
    file.rename(tmp_path / "aside")
    assert "not whole" in next(iter(fates(path, "--delete", "--older-than", "0").values()))
    (tmp_path / "aside").rename(file)
    flip(file, 9000)
    assert "not whole" in next(iter(fates(path, "--delete", "--older-than", "0").values()))
    flip(file, 9000)
    fates(path, "--delete", "--older-than", "0")
    assert files_in(path) == new


def test_repair_rebuilds_the_index_for_stock(saved):
    path = saved / "shardkeep"
    whole = files_in(path)
    assert report("repair", path)["written"] == []
    for spoil in (
        lambda file: file.unlink(),
        lambda file: flip(file, 500),
        lambda file: file.write_bytes(b""),
    ):
        spoil(path / ".metadata")
        spoilt = files_in(path)
        assert "repair" in run("verify", path).out
        assert "Would rebuild" in run("repair", path, "--dry-run").out
        assert files_in(path) == spoilt
        assert report("repair", path)["written"] == [
            {"file": str(path / ".metadata"), "from": None}
        ]
        assert files_in(path) == whole


def test_repair_restores_from_the_other_hosts_and_fills_a_new_one(private):
    parts = private(copies=2)
    whole = [files_in(part) for part in parts]
    flip_element(next(parts[0].glob("data.*/0.distcp")), WEIGHT, 9)
    next(parts[2].glob("data.*/1.distcp")).write_bytes(b"short")
    flip(next(parts[0].glob("manifest.*")), 50)
    assert len(report("repair", *parts)["written"]) == 3
    assert [files_in(part) for part in parts] == whole
    shutil.rmtree(parts[1])
    parts[1].mkdir()
    report("repair", *parts)
    assert [files_in(part) for part in parts] == whole


def test_repair_restores_from_a_backup_and_says_what_stays_lost(saved, tmp_path):
    path = saved / "shardkeep"
    whole, backup = files_in(path), shutil.copytree(path, tmp_path / "backup")
    files = sorted(path.glob("data.*/*"))
    files[0].unlink()
    flip(files[1], 5000)
    lost = report("repair", path, status=1)["lost"]
    assert ["'model.grid'" in one["holds"] for one in lost] == [True, True]
    next(path.glob("manifest.*")).unlink()
    refused("repair", path, saying=["no good copy of manifest", "--from"])
    report("repair", path, "--from", backup)
    assert files_in(path) == files_in(backup) == whole
    shardkeep.save(backup, {"other": ramp(1)})
    refused("repair", path, "--from", backup, saying=["very same save"])


def test_repair_leaves_other_programs_checkpoints_alone(saved):
    refused("repair", saved / "dcp", saying=["did not save"])
    dcp.save({"w": ramp(2)}, checkpoint_id=saved / "shardkeep")
    refused("repair", saved / "shardkeep", saying=["two checkpoints"])
    refused("repair", saved / "shardkeep", "--prefer", "shardkeep", saying=["two checkpoints"])
    assert_same(shardkeep.load(saved / "shardkeep", prefer="stock"), {"w": ramp(2)})
