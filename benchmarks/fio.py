"""The storage's own limit. fio moves the same number of bytes from and to buffers in the cache."""

import json
import os
import subprocess
from pathlib import Path

from harness import MIB, make_cold

_CORES = len(os.sched_getaffinity(0))
# The jobs of each mode, and its options.
MODES = {
    "fio, buffered": (_CORES, ["--bs=1M"]),
    "fio, direct": (_CORES, ["--bs=4M", "--direct=1"]),
    "fio, direct, queued": (_CORES, ["--bs=1M", "--direct=1", "--ioengine=libaio", "--iodepth=8"]),
}


def measure(mode: str, directory: Path, size: int) -> tuple[float, float]:
    """The seconds of a durable write and of a cold read, as fio counts them."""
    directory.mkdir()
    # Its files must be made while it is timed, as a save's are.
    write = _run(mode, directory, size, "write", "--fallocate=none", "--create_on_open=1", "--end_fsync=1")
    make_cold(directory)
    return write, _run(mode, directory, size, "read")


def _run(mode: str, directory: Path, size: int, verb: str, *more: str) -> float:
    jobs, options = MODES[mode]
    each = -(-size // jobs // (4 * MIB)) * 4 * MIB
    command = ["fio", "--name=limit", "--output-format=json", "--group_reporting", "--thread"]
    command += [f"--rw={verb}", f"--numjobs={jobs}", f"--size={each}", *options, *more]
    printed = subprocess.run(command, cwd=directory, check=True, stdout=subprocess.PIPE).stdout
    result = json.loads(printed)["jobs"][0][verb]
    if result["io_bytes"] != each * jobs:
        raise SystemExit(f"{mode} moved {result['io_bytes']} of {each * jobs} bytes")
    return float(result["runtime"]) / 1000 * size / (each * jobs)
