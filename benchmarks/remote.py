"""Times shardkeep and stock DCP over s3fs side by side, on a MinIO server of its own.

Run it through scripts/benchmark, which gives it the server and a network of loopback alone.
"""

import argparse
import shutil
import statistics
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import fsspec
import memory
import servers
import torch
import torch.distributed.checkpoint as dcp
from harness import MIB, SIDE, TENSORS, State, Step, seconds
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

import shardkeep

# The port of a proxy before the server, which delays each request by DELAY seconds.
DELAYED = 9001
DELAY = 0.02


def stock(threads: int) -> tuple[Step, Step]:
    return (
        lambda url, state: dcp.save(state, storage_writer=FsspecWriter(url, thread_count=threads)),
        lambda url, state: dcp.load(state, checkpoint_id=url),
    )


CONTENDERS: dict[str, tuple[Step, Step]] = {
    "shardkeep": (shardkeep.save, shardkeep.load),
    "DCP, default": stock(threads=1),
    "DCP, 4 threads": stock(threads=4),
}


def compare(root: Path, source: State, port: int, rounds: int, targets: dict[str, float]) -> None:
    """Times all contenders. `targets` says by verb how many times as fast shardkeep should be."""
    servers.use_endpoint(port)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    target = {name: torch.empty_like(tensor) for name, tensor in source.items()}
    times = defaultdict(list)
    names = list(CONTENDERS)
    for turn in range(rounds + 1):  # the first warms up
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            for tensor in target.values():
                tensor.fill_(-7)
            url = f"s3://bkt/{port}-{turn}-{names.index(name)}"
            for verb, step, state in zip(
                ("save", "load"), CONTENDERS[name], (source, target), strict=True
            ):
                fsspec.filesystem("s3").invalidate_cache()  # a job that resumes has seen nothing
                times[verb, name].append(seconds(step, url, state))
            if not all(torch.equal(target[key], source[key]) for key in source):
                raise SystemExit(f"{name} loaded wrong data")
            # MinIO would keep it in its trash for minutes, which fills the memory.
            shutil.rmtree(root / url.removeprefix("s3://"))

    for verb, wanted in targets.items():
        median = {name: statistics.median(times[verb, name][1:]) for name in names}
        for name in names:
            took = times[verb, name][1:]
            print(f"  {verb} {name:15} {median[name]:.3f} ({min(took):.3f} to {max(took):.3f})")
        for name in names[1:]:
            ratio = median[name] / median["shardkeep"]
            outcome = "met" if ratio >= wanted else "MISSED"
            print(f"{verb}: {ratio:.2f}x {name}; the target, {wanted}x, is {outcome}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default="/dev/shm", help="for the server (default: tmpfs)")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is")
    with (
        tempfile.TemporaryDirectory(dir=arguments.directory) as root,
        servers.minio(Path(root)),
        servers.proxy(DELAYED, servers.Limits(delay=DELAY)),
    ):
        print(f"{TENSORS * SIDE * SIDE * 4 / 1e9:.2f} GB; median seconds (least to most)")
        large = {f"layer{n}": torch.randn(SIDE, SIDE) for n in range(TENSORS)}
        compare(Path(root), large, servers.SERVER_PORT, arguments.rounds, {"save": 1.5, "load": 2})
        print("Extra peak memory in MiB")
        for name in ("41 tensors, 1 GB", "41 staged tensors, 1 GB"):
            for budget in (512 * MIB, 64 * MIB):
                memory.report(name, "s3://bkt/memory", budget)
        print(f"2,000 tensors of 16 KiB, with {DELAY * 1000:.0f} ms added to each request")
        small = {f"layer{n}": torch.randn(64, 64) for n in range(2000)}
        compare(Path(root), small, DELAYED, arguments.rounds, {"load": 10})


if __name__ == "__main__":
    main()
