"""A MinIO server, and a proxy before it that makes it as slow as a real bucket and counts bytes."""

import asyncio
import ctypes
import multiprocessing
import os
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SERVER_PORT = 9000
_CHUNK = 1 << 18


@dataclass(frozen=True)
class Limits:
    """Seconds that each request waits, and bytes a second for one connection and for all."""

    delay: float = 0
    each: float = float("inf")
    total: float = float("inf")


class Traffic(ctypes.Structure):
    """The bytes that a proxy has passed to the server, and back from it."""

    _fields_ = (("up", ctypes.c_int64), ("down", ctypes.c_int64))


class Pace:
    """A rate that is shared by all who wait for it. Time that goes unused is not saved up."""

    # How far a sleep may overrun without lowering the rate.
    _SLACK = 0.004

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._free_at = 0.0

    def reserve(self, size: int) -> float:
        """The time at which so many more bytes will have passed."""
        self._free_at = max(self._free_at, time.monotonic() - self._SLACK) + size / self._rate
        return self._free_at


def use_endpoint(port: int) -> None:
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"


@contextmanager
def minio(directory: Path) -> Iterator[None]:
    """Runs the server with the bucket "bkt", and replaces the credentials in the environment."""
    (directory / "bkt").mkdir()
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        dict.fromkeys(["MINIO_ROOT_USER", "AWS_ACCESS_KEY_ID"], "testkey")
        | dict.fromkeys(["MINIO_ROOT_PASSWORD", "AWS_SECRET_ACCESS_KEY"], "testsecret")
        | {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "AWS_EC2_METADATA_DISABLED": "true"}
        | {"AWS_REGION": "us-east-1"}
    )
    use_endpoint(SERVER_PORT)
    address = f"127.0.0.1:{SERVER_PORT}"
    server = subprocess.Popen(["minio", "server", "--quiet", "--address", address, directory])
    try:
        while server.poll() is None:
            with suppress(OSError):
                urllib.request.urlopen(f"http://{address}/minio/health/cluster")
                break
            time.sleep(0.1)
        yield
    finally:
        server.kill()
        server.wait()


@contextmanager
def proxy(port: int, limits: Limits) -> Iterator[Traffic]:
    """Runs a proxy for the server, and yields its running counts."""
    context = multiprocessing.get_context("spawn")
    traffic, is_ready = context.RawValue(Traffic), context.Event()
    process = context.Process(target=_run_proxy, args=(port, limits, traffic, is_ready))
    process.start()
    try:
        is_ready.wait()
        yield traffic
    finally:
        process.kill()
        process.join()


def _run_proxy(port: int, limits: Limits, traffic: Traffic, is_ready: Any) -> None:
    shared = Pace(limits.total)

    async def pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter, is_up: bool) -> None:
        own = Pace(limits.each)
        with suppress(ConnectionError):
            while data := await source.read(_CHUNK):
                if is_up and limits.delay and b" HTTP/1.1\r\n" in data[:2000]:
                    await asyncio.sleep(limits.delay)
                due = max(own.reserve(len(data)), shared.reserve(len(data)))
                if (wait := due - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                if is_up:
                    traffic.up += len(data)
                else:
                    traffic.down += len(data)
                sink.write(data)
                await sink.drain()
        sink.close()

    async def serve(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(
            "127.0.0.1", SERVER_PORT, limit=_CHUNK
        )
        await asyncio.gather(
            pump(from_client, to_server, True), pump(from_server, to_client, False)
        )

    async def main() -> None:
        server = await asyncio.start_server(serve, "127.0.0.1", port, limit=_CHUNK)
        is_ready.set()
        await server.serve_forever()

    asyncio.run(main())
