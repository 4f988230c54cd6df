"""Times a save and a load through a simulated device and a slow bucket, against the slower link.

Conjugate views stand in for tensors on a GPU, as they are staged in just the same way. Each copy of
one is then made to last as long as the device's link would take. Run it through scripts/benchmark.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import servers
import torch
from harness import MIB, State, Target

import shardkeep
from shardkeep._adapters.torch import device

PROXY_PORT = 9001
DELAY = 0.02
# What one connection carries. These rates are low, so that two cores are not the limit.
CONNECTION_RATE = 8e6
# shardkeep has 16 requests open, of at most 8 MiB. This is the rate if none of them ever waits.
BUCKET_RATE = 16 * 8 * MIB / (DELAY + 8 * MIB / CONNECTION_RATE)


def slow_device(rate: float) -> Any:
    """Has each wait for the device last until its link has carried all copies since the last."""
    start_copy, free_at = device.start_copy, [0.0]

    def start(target: torch.Tensor, source: torch.Tensor) -> None:
        free_at[0] = max(free_at[0], time.monotonic()) + source.nbytes / rate
        start_copy(target, source)

    def finish(_: torch.device) -> None:
        time.sleep(max(free_at[0] - time.monotonic(), 0))

    return mock.patch.multiple(device, start_copy=start, finish_copies=finish)


def make_state() -> State:
    """1.07 GB, in tensors that are two whole pieces each."""
    return {f"layer{n}": torch.randn(4096, 4096, dtype=torch.cfloat).conj() for n in range(8)}


def main() -> None:
    arguments = harness.parser_with_places(__doc__, rounds=1).parse_args()
    source, target = make_state(), make_state()
    size = harness.size_of(source)
    limits = servers.Limits(delay=DELAY, each=CONNECTION_RATE)
    with (
        tempfile.TemporaryDirectory(dir=arguments.tmpfs) as root,
        servers.minio(Path(root)),
        servers.proxy(PROXY_PORT, limits),
    ):
        servers.use_endpoint(PROXY_PORT)
        shardkeep.save("s3://bkt/warm", 0)
        print(f"{size / 1e9:.2f} GB, and a bucket that carries {BUCKET_RATE / 1e6:.0f} MB/s")
        for device_rate in (4 * BUCKET_RATE, BUCKET_RATE, BUCKET_RATE / 2):
            print(f"A device that carries {device_rate / 1e6:.0f} MB/s")
            for step, state in ((shardkeep.save, source), (shardkeep.load, target)):
                harness.blank(target)
                with slow_device(device_rate):
                    times = [
                        harness.seconds(step, "s3://bkt/staged", state)
                        for _ in range(arguments.rounds)
                    ]
                share = size / statistics.median(times) / min(device_rate, BUCKET_RATE)
                print(
                    Target(f"{step.__name__}, of the slower link's rate", share, 0.85), flush=True
                )
            harness.require_equal(target, source, "shardkeep")


if __name__ == "__main__":
    main()
