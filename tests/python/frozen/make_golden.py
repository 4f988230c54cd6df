"""Writes the golden checkpoints of the installed version's format to a new archive.

Usage: python make_golden.py ARCHIVE.tar.xz
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

import fsspec
import golden_states as states
import torch.distributed.checkpoint as stock

import shardkeep
from shardkeep._runtime.collective import collective
from shardkeep._save.operation import SaveOperation, SaveOptions
from shardkeep._tree.tree import Dialect, Tree
from support.ranks import Ranks


def save_all(root):
    shardkeep.save(root / "kinds", states.kinds())
    shardkeep.save(root / "root", states.ramp(3))

    stock.save(states.plain(0), checkpoint_id=root / "over-stock")
    index = (root / "over-stock/.metadata").read_bytes()
    shardkeep.save(root / "over-stock", states.plain(1))
    (root / "over-stock/.metadata").write_bytes(index)  # as a crash just after the commit leaves it

    # As the stand-in for torch_xla's manager saves, but without needing torch_xla.
    with collective("save", root / "for-xla", group=None, timeout=60, memory=1 << 20) as call:
        SaveOperation(call, Tree(states.plain(0), Dialect.XLA), SaveOptions()).run()

    shardkeep.save("memory://uploaded", states.large())
    fsspec.filesystem("memory").get("/uploaded", str(root / "uploaded"), recursive=True)

    with shardkeep.Manager(root / "run") as manager:
        for step, metric in [(10, 0.25), (20, 0.5)]:
            manager.save(step, states.plain(step), metric=metric)

    hosts = [root / f"host{rank // 4}" for rank in range(states.RANKS)]
    for host in set(hosts):
        host.mkdir()
    ranks = Ranks()
    for outcome in ranks.attempt(
        states.RANKS, lambda rank: shardkeep.save("sharded", states.sharded(rank), copies=2), hosts
    ):
        assert outcome.error is None, outcome.trace
    ranks.close()

    import jax

    shardkeep.save(root / "jax", {"key": jax.random.key(5), "weight": jax.numpy.arange(3)})


def anonymous(entry):
    """Keeps the user and the time out of the archive."""
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", JAX_PLATFORMS="cpu")
    with tempfile.TemporaryDirectory() as root, tarfile.open(sys.argv[1], "x:xz") as archive:
        save_all(Path(root))
        archive.add(root, ".", filter=anonymous)
