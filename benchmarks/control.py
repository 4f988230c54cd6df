"""Replays the control traffic of a save by 16,384 ranks on a real TCPStore, and times it.

The scale benchmark's program records the traffic. One client then makes all ranks' requests in
turn, through shardkeep's own wrapper, to a server in another process.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import time
from collections import Counter
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch.distributed as dist

from shardkeep._communication.torch_store import TorchStore

# The most seconds that are wanted, for the rounds before the snapshot and for all.
STALL_TARGET, TARGET = 0.3, 1.5


class Request(NamedTuple):
    """`part` is "stall" or "later", and `verb` is a method of TorchStore."""

    part: str
    rank: int
    verb: str
    key: str
    size: int


def record(program: str, ranks: int, route: str) -> list[Request]:
    output = subprocess.check_output([program, "traffic", str(ranks), route], text=True)
    lines = map(str.split, output.splitlines())
    return [Request(part, int(rank), verb, key, int(size)) for part, rank, verb, key, size in lines]


def serve(pipe: Connection) -> None:
    """Hosts the store, and answers each message with the processor time that it has used."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(server.port)
    while pipe.recv():
        pipe.send(time.process_time())


def replay(store: TorchStore, requests: list[Request], *, misses: int) -> None:
    """With `misses`, each wait of a follower first makes so many looks that find nothing."""
    values = {size: os.urandom(size) for size in {request.size for request in requests}}
    for _, rank, verb, key, size in requests:
        if verb in ("set", "append"):
            getattr(store, verb)(key, values[size])
            continue
        for _ in range(misses if rank > 0 and verb == "peek" else 0):
            store.peek("absent")
        getattr(store, verb)(key)
    store.peek("absent")  # the store answers no set or append, so this waits for those


def measure(requests: list[Request], rounds: int, misses: int) -> dict[str, tuple[float, float]]:
    """For each part, the median seconds of the replay and of the server's processor."""
    pipe, far_end = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(far_end,))
    server.start()
    client = dist.TCPStore("127.0.0.1", pipe.recv())

    def clocks() -> tuple[float, float]:
        pipe.send(True)
        return time.perf_counter(), pipe.recv()

    times: dict[str, list[tuple[float, float]]] = {"stall": [], "later": []}
    for turn in range(rounds):
        store = TorchStore(client, f"shardkeep/{turn:012}")
        for part, taken in times.items():
            chosen = [request for request in requests if request.part == part]
            before = clocks()
            replay(store, chosen, misses=misses)
            after = clocks()
            taken.append((after[0] - before[0], after[1] - before[1]))
    pipe.send(False)
    server.join()
    return {
        part: (statistics.median(t[0] for t in taken), statistics.median(t[1] for t in taken))
        for part, taken in times.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the scale benchmark's")
    parser.add_argument("--ranks", type=int, default=16384)
    parser.add_argument("--route", choices=["combined", "direct"], action="append")
    arguments = parser.parse_args()
    for route in arguments.route or ["combined", "direct"]:
        requests = record(arguments.program, arguments.ranks, route)
        counts = Counter(request.part for request in requests)
        megabytes = sum(request.size for request in requests) / 1e6
        print(
            f"{route}: {len(requests)} requests, {counts['stall']} in the stall; {megabytes:.0f} MB"
        )
        for misses in (0, 1) if route == "combined" else (0,):
            times = measure(requests, 5 if route == "combined" else 1, misses)
            for what, (wall, server), target in (
                ("the stall", times["stall"], STALL_TARGET),
                ("in all", map(sum, zip(*times.values(), strict=True)), TARGET),
            ):
                print(
                    f"  with {misses} vain looks in each wait, {what}: {wall:.2f} s, and "
                    f"{server:.2f} s of the server's processor; under {target} s is "
                    + ("met" if wall < target else "MISSED"),
                    flush=True,
                )


if __name__ == "__main__":
    main()
