"""The storage's own limit. fio moves the same number of bytes from and to buffers in the cache."""

import json
import os
import subprocess
from pathlib import Path

from harness import MIB, make_cold

MODES = {
    "fio, buffered": ["--bs=1M", "--fallocate=none"],
    # ext4 queues direct writes only within space that is allocated.
    "fio, direct": ["--bs=4M", "--direct=1", "--ioengine=libaio", "--iodepth=4"],
}
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def measure(mode: str, directory: Path, size: int) -> tuple[float, float]:
    """The seconds of a durable write and of a cold read, as fio counts them."""
    directory.mkdir()
    write = _run(mode, directory, size, "write")
    make_cold(directory)
    return write, _run(mode, directory, size, "read")


def _run(mode: str, directory: Path, size: int, verb: str) -> float:
    jobs = len(os.sched_getaffinity(0))
    each = -(-size // jobs // (4 * MIB)) * 4 * MIB
    command = ["fio", "--name=limit", "--output-format=json", "--group_reporting", "--thread"]
    command += [
        f"--rw={verb}",
        f"--numjobs={jobs}",
        f"--size={each}",
        "--end_fsync=1",
        *MODES[mode],
    ]
    printed = subprocess.run(
        command, cwd=directory, env=os.environ | _HUGE_PAGES, check=True, stdout=subprocess.PIPE
    ).stdout
    result = json.loads(printed)["jobs"][0][verb]
    if result["io_bytes"] != each * jobs:
        raise SystemExit(f"{mode} moved {result['io_bytes']} of {each * jobs} bytes")
    return float(result["runtime"]) / 1000 * size / (each * jobs)
