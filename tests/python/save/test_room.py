"""Room for two checkpoints is enough after a kill at any moment of a save."""

import pytest

from support.tools import own_mounts, python

# It kills a save as soon as the directory shows a certain state, and then saves twice more.
KILLS = """
    import glob, os, signal, sys, numpy as np, shardkeep

    disk, is_managed = sys.argv[1], sys.argv[2] == "manager"
    state = {"w": np.ones(1_000_000, np.float32)}  # 4 MB, on a disk of 10

    def save():
        if not is_managed:
            return shardkeep.save(f"{disk}/run/ckpt", state)
        with shardkeep.Manager(f"{disk}/run", keep=1) as manager:
            restored = manager.restore(missing_ok=True)
            manager.save(restored.step + stride if restored else 0, state)

    def count(pattern):
        return len(glob.glob(f"{disk}/run/*/{pattern}"))

    def used():
        room = os.statvfs(disk)
        return (room.f_blocks - room.f_bfree) * room.f_frsize

    stride = 1
    save()
    for manifests in (1, 2):  # before the commit, and before the clean-up
        for attempt in range(500):
            stride = 5
            if (child := os.fork()) == 0:
                os.nice(19)
                save()
                os._exit(0)
            while not os.waitpid(child, os.WNOHANG)[0]:
                if used() > 7e6 and count("manifest.*") == manifests:
                    os.kill(child, signal.SIGKILL)
            if used() > 7e6 and count("manifest.*") == manifests:
                break
        else:
            sys.exit("no kill came in time")
        stride = 1  # a lower step than the one that was killed
        save()
        save()
        print(count("data.*"))
"""


@pytest.mark.parametrize("kind", ["path", "manager"])
def test_the_leftovers_of_a_killed_save_never_fill_the_disk(tmp_path, kind):
    small_disk = f'mount -t tmpfs -o size=10m tmpfs {tmp_path} && exec "$@"'
    prefix = [*own_mounts(), "sh", "-c", small_disk, "-"]
    assert python(KILLS, tmp_path, kind, prefix=prefix).split() == ["1", "1"]
