"""Makes many saves of every kind in one job, and checks that nothing piles up."""

import argparse
import ctypes
import gc
import os
import re
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

import shardkeep
from support.tools import Shard, distribute, ramp

RANKS, SAMPLES = 2, 10
# How far each resource may rise. Which keys are yet to be erased depends on how far the other rank
# has come.
SLACK = {"allocated KiB": 512, "resident KiB": 4096, "store keys": 8}
# The sample that each resource is compared with, if not the second. malloc keeps a freed write
# buffer in the arena of each thread, so resident memory rises in steps over the first 40 saves.
BASELINE = {"resident KiB": SAMPLES // 2}


class MallocInfo(ctypes.Structure):
    """The result of glibc's mallinfo()."""

    _fields_ = [
        (name, ctypes.c_uint)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    ]


def allocated_bytes():
    """What malloc has handed out and not got back, from its arenas and from mappings."""
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = MallocInfo
    info = mallinfo()
    return info.uordblks + info.hblkhd


def resources(root):
    dist.barrier()
    gc.collect()
    time.sleep(0.2)  # a thread ends just after its future is done
    status = Path("/proc/self/status").read_text()
    found = {
        "allocated KiB": allocated_bytes() // 1024,
        "resident KiB": int(re.search(r"RssAnon:\s+(\d+)", status)[1]),
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "store keys": dist.distributed_c10d._get_default_store().num_keys(),
        "files": sum(len(files) for *_, files in os.walk(root)),
    }
    dist.barrier()
    return found


def run_rank(rank, root, port, saves):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANKS)
    torch.set_num_threads(1)
    model = {f"layer{n}": distribute(ramp(256, 8 << n), (RANKS,), Shard(0)) for n in range(8)}
    state = {"model": model, "loader": shardkeep.PerRank(rank)}
    samples = []
    with shardkeep.Manager(f"{root}/run", keep=2) as manager:
        for step in range(1, saves + 1):
            state["step"] = step
            if step % 4 == 0:
                shardkeep.save(f"{root}/ckpt", state)
                assert shardkeep.load(f"{root}/ckpt", state | {"step": 0})["step"] == step
            elif step % 4 == 1:
                shardkeep.async_save(f"{root}/ckpt", state, overlap=True)
            else:
                manager.save(step, state)
            if step % (saves // SAMPLES) == 0:
                manager.wait()
                samples.append(resources(root))
    series = {name: [sample[name] for sample in samples] for name in samples[0]}
    print("".join(f"rank {rank}, {name}: {values}\n" for name, values in series.items()), end="")
    for name, values in series.items():
        limit = values[BASELINE.get(name, 1)] + SLACK.get(name, 0)
        assert values[-1] <= limit, f"{name} are piling up"
    dist.destroy_process_group()


if __name__ == "__main__":
    from support.ranks import free_port

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saves", type=int, help=f"a multiple of {4 * SAMPLES}")
    saves = parser.parse_args().saves
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory(dir="/var/tmp") as root:
        start_processes(run_rank, (root, free_port(), saves), RANKS, start_method="fork")
    print(f"{saves} saves: nothing piled up")
