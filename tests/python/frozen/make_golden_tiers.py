"""Writes a run with a local tier and a frozen base, as the installed version does, to an archive.

Two hosts have saved steps 1 to 5. The root has step 4, and step 5 is in the local tier alone.
"""

import os
import shutil
import sys
import tarfile

import golden_states as states
from make_golden import anonymous

import shardkeep
from support.ranks import Ranks

# A local tier records its root's path, so this one is in the archive.
PLACE = "/tmp/golden"


def save(rank):
    with shardkeep.Manager(
        f"{PLACE}/run", every=4, local=f"{PLACE}/host{rank}", local_every=1
    ) as m:
        for step in range(1, 6):
            m.save(step, states.frozen(step, rank))
            if step == 4:
                m.drain()
        m.wait()
        if rank == 0:
            with tarfile.open(sys.argv[1], "x:xz") as archive:
                archive.add(PLACE, ".", filter=anonymous)


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    os.mkdir(PLACE)
    ranks = Ranks()
    ranks.run(2, save)
    ranks.close()
    shutil.rmtree(PLACE)
