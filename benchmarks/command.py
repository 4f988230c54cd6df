"""The shardkeep command, each time in a new process: its start, a conversion and a verification."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import fio
import harness
import torch
import torch.distributed.checkpoint as dcp
from harness import State, Target

import shardkeep

# Ends each program below. It prints the seconds of the work, without imports, and the peak in kB
# of the process or of a child, whichever is larger.
_REPORT = """
import resource
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
of_children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, max(peak, of_children))
"""
OURS = """
import sys, time
from shardkeep._command import main
start = time.perf_counter()
assert main(sys.argv[1:]) == 0
"""
STOCK = """
import os, sys, time
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
start = time.perf_counter()
dcp_to_torch_save(*sys.argv[1:])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
"""


# The seconds of a program's work and of its whole process, and its peak in MB.
Measured = tuple[float, float, float]


def run(code: str, *arguments: Path | str) -> Measured:
    start = time.perf_counter()
    command = [sys.executable, "-W", "ignore", "-c", code + _REPORT, *map(str, arguments)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    work, peak = printed.splitlines()[-1].split()
    return float(work), time.perf_counter() - start, int(peak) * 1024 / 1e6


def measure_conversion(root: Path, state: State, rounds: int) -> None:
    source, out = root / "stock DCP's", root / "out.pt"
    commands = {
        "shardkeep convert": lambda: run(OURS, "convert", source, out, "--to", "torch"),
        "dcp_to_torch_save": lambda: run(STOCK, source, out),
    }
    results: dict[str, list[Measured]] = defaultdict(list)
    for name, is_counted in harness.in_turns(list(commands), rounds):
        harness.warm_up_memory(harness.size_of(state))
        harness.make_cold(source)
        results[name] += [commands[name]()] * is_counted
        harness.require_equal(torch.load(out, weights_only=True, mmap=True), state, name)
        out.unlink()
    compare_conversions(results, speedup=2)


def compare_conversions(results: dict[str, list[Measured]], speedup: float) -> None:
    """Prints what `run` has measured for two converters, of which shardkeep's is the first."""
    medians = []
    for name, values in results.items():
        work, whole, peaks = zip(*values, strict=True)
        print(
            f"  {name}: {harness.spread(work)}; whole {harness.spread(whole)}; {max(peaks):.0f} MB"
        )
        medians.append((statistics.median(work), statistics.median(whole), max(peaks)))
    ours, theirs = medians
    print(Target("the work against the other's", theirs[0] / ours[0], speedup))
    print(Target("the whole process against the other's", theirs[1] / ours[1], speedup))
    print(Target("its memory against 256 MB", ours[2] / 256, 1, is_ceiling=True))


def measure_verification(root: Path, size: int, rounds: int) -> None:
    times: dict[str, list[float]] = defaultdict(list)
    saved = ["shardkeep's", "stock DCP's"]
    for name, is_counted in harness.in_turns([*saved, *fio.MODES], rounds):
        if name in saved:
            harness.make_cold(root / name)
            times[name] += [run(OURS, "verify", root / name)[0]] * is_counted
        else:
            times[name] += [fio.measure(name, root / "fio", size)[1]] * is_counted
            shutil.rmtree(root / "fio")
            os.sync()
    for name, values in times.items():
        print(f"  {name}: {harness.spread(values)}")
    limit = min(statistics.median(times[mode]) for mode in fio.MODES)
    for name in saved:
        print(Target(f"verifying {name} against fio", limit / statistics.median(times[name]), 0.9))


def main() -> None:
    arguments = harness.parser_with_places(__doc__, rounds=3).parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is")
    state = {f"layer{n}": torch.randn(harness.SIDE, harness.SIDE) for n in range(80)}
    with tempfile.TemporaryDirectory(dir=arguments.disk) as place:
        root = Path(place)
        shardkeep.save(root / "shardkeep's", state)
        dcp.save(state, checkpoint_id=root / "stock DCP's")
        starts = [run(OURS, "inspect", root / "shardkeep's")[1] for _ in range(9)]
        print(f"A whole inspect, in seconds: {harness.spread(starts)}; the bound is 0.3")
        print(f"Converting {harness.size_of(state) / 1e9:.1f} GB from stock DCP to torch.save")
        measure_conversion(root, state, arguments.rounds)
        print("Verifying as much")
        measure_verification(root, harness.size_of(state), arguments.rounds)


if __name__ == "__main__":
    main()
