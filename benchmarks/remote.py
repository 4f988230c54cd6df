"""Times shardkeep and stock DCP over s3fs side by side, on a MinIO server of its own.

Run it through scripts/benchmark, which gives it the server and a network of loopback alone.
"""

import argparse
import asyncio
import multiprocessing
import os
import shutil
import statistics
import subprocess
import tempfile
import time
import urllib.request
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
import memory
import torch
import torch.distributed.checkpoint as dcp
from harness import MIB, SIDE, TENSORS, State, Step, seconds
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

import shardkeep

# The ports of the server, and of a proxy before it that delays each request by DELAY seconds.
DIRECT, DELAYED = 9000, 9001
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


def delay_requests() -> None:
    """Passes connections on to the server, and holds back the start of each request."""

    async def serve(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection("127.0.0.1", DIRECT, limit=1 << 20)

        async def pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
            with suppress(ConnectionError):
                while data := await source.read(1 << 20):
                    if sink is to_server and b" HTTP/1.1\r\n" in data[:2000]:
                        await asyncio.sleep(DELAY)
                    sink.write(data)
                    await sink.drain()
            sink.close()

        await asyncio.gather(pump(from_client, to_server), pump(from_server, to_client))

    async def main() -> None:
        await (await asyncio.start_server(serve, "127.0.0.1", DELAYED)).serve_forever()

    asyncio.run(main())


@contextmanager
def minio(directory: Path) -> Iterator[None]:
    """Runs the server and the proxy, and replaces the credentials in the environment."""
    (directory / "bkt").mkdir()
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        dict.fromkeys(["MINIO_ROOT_USER", "AWS_ACCESS_KEY_ID"], "testkey")
        | dict.fromkeys(["MINIO_ROOT_PASSWORD", "AWS_SECRET_ACCESS_KEY"], "testsecret")
        | {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "AWS_EC2_METADATA_DISABLED": "true"}
    )
    address = f"127.0.0.1:{DIRECT}"
    server = subprocess.Popen(["minio", "server", "--quiet", "--address", address, directory])
    proxy = multiprocessing.Process(target=delay_requests, daemon=True)
    proxy.start()
    try:
        while server.poll() is None:
            with suppress(OSError):
                urllib.request.urlopen(f"http://{address}/minio/health/cluster")
                break
            time.sleep(0.1)
        yield
    finally:
        server.kill()
        proxy.kill()


def compare(root: Path, source: State, port: int, rounds: int, targets: dict[str, float]) -> None:
    """Times all contenders. `targets` says by verb how many times as fast shardkeep should be."""
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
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
    with tempfile.TemporaryDirectory(dir=arguments.directory) as root, minio(Path(root)):
        print(f"{TENSORS * SIDE * SIDE * 4 / 1e9:.2f} GB; median seconds (least to most)")
        large = {f"layer{n}": torch.randn(SIDE, SIDE) for n in range(TENSORS)}
        compare(Path(root), large, DIRECT, arguments.rounds, {"save": 1.5, "load": 2})
        print("Extra peak memory in MiB")
        for name in ("41 tensors, 1 GB", "41 staged tensors, 1 GB"):
            for budget in (512 * MIB, 64 * MIB):
                memory.report(name, "s3://bkt/memory", budget)
        print(f"2,000 tensors of 16 KiB, with {DELAY * 1000:.0f} ms added to each request")
        small = {f"layer{n}": torch.randn(64, 64) for n in range(2000)}
        compare(Path(root), small, DELAYED, arguments.rounds, {"load": 10})


if __name__ == "__main__":
    main()
