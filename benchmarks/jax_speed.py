"""Times shardkeep beside Orbax on sharded JAX arrays, and its transfers between processes."""

import ctypes
import logging
import multiprocessing
import os
import shutil
import socket
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import harness
import jax
import numpy as np
import orbax.checkpoint as ocp
from harness import MIB, Target
from memory import SLACK, status

import shardkeep

jax.config.update("jax_platforms", "cpu")  # or JAX asks the cloud whether this is a TPU
jax.config.update("jax_num_cpu_devices", 4)

# A save, and a load that returns the new state.
Contender = tuple[Callable[[Path, Any], object], Callable[[Path, Any], Any]]


class Work(NamedTuple):
    """A state of square arrays, and how many times as fast as Orbax shardkeep should be on it."""

    arrays: int
    side: int
    speedup: float


WORKS = {
    "1.07 GB in 41 arrays": Work(arrays=harness.TENSORS, side=harness.SIDE, speedup=2),
    "5,000 arrays of 16 KiB": Work(arrays=5000, side=64, speedup=5),
}
BUDGET = 64 * MIB


def make_state(count: int, side: int) -> dict[str, jax.Array]:
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
    random = np.random.default_rng(0)
    wholes = (random.standard_normal((side, side), np.float32) for _ in range(count))
    return {
        f"layer{n}": jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
        for n, whole in enumerate(wholes)
    }


def describe(state: dict[str, jax.Array]) -> dict[str, Any]:
    return {
        k: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for k, x in state.items()
    }


def orbax(*, compresses: bool) -> Contender:
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=compresses))

    def load(path: Path, target: Any) -> Any:
        how = ocp.checkpoint_utils.construct_restore_args(target)
        return checkpointer.restore(path, item=target, restore_args=how)

    return checkpointer.save, load


def run(contender: Contender, path: Path, work: str) -> tuple[float, float]:
    """The seconds of one save and one load."""
    # New arrays, as in training: JAX keeps what a contender has once asked of an array.
    state = make_state(WORKS[work].arrays, WORKS[work].side)
    target, size = describe(state), sum(array.nbytes for array in state.values())
    harness.warm_up_memory(size)
    save = harness.seconds(contender[0], path, state)  # type: ignore[arg-type]
    harness.warm_up_memory(size)
    start = time.perf_counter()
    loaded = jax.block_until_ready(contender[1](path, target))
    load = time.perf_counter() - start
    require_equal(loaded, state)
    shutil.rmtree(path)
    return save, load


def require_equal(loaded: dict[str, jax.Array], state: dict[str, jax.Array]) -> None:
    for key, array in state.items():
        pairs = zip(loaded[key].addressable_shards, array.addressable_shards, strict=True)
        if not all(a.index == b.index and np.array_equal(a.data, b.data) for a, b in pairs):
            raise SystemExit(f"wrong data in {key}")


def compare(work: str, path: Path, rounds: int) -> None:
    contenders: dict[str, Contender] = {
        "shardkeep": (shardkeep.save, shardkeep.load),
        "Orbax, default": orbax(compresses=True),
        "Orbax, raw": orbax(compresses=False),
    }
    times: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for name, is_counted in harness.in_turns(list(contenders), rounds):
        times[name] += [run(contenders[name], path, work)] * is_counted
    columns = {name: list(zip(*rows, strict=True)) for name, rows in times.items()}
    print(f"\n{work}\n\n| | Save | Load |\n|---|---|---|")
    for name, (saves, loads) in columns.items():
        print(f"| {name} | {harness.spread(saves)} | {harness.spread(loads)} |")
    for position, verb in enumerate(("save", "load")):
        ours, *others = (statistics.median(column[position]) for column in columns.values())
        print(
            Target(
                f"{verb} against Orbax's faster setting", min(others) / ours, WORKS[work].speedup
            )
        )


def extra_memory(work: str, path: Path) -> list[int]:
    """The extra peak bytes of a save and of a load, without the arrays that the load returns."""
    state = make_state(WORKS[work].arrays, WORKS[work].side)
    target, extra = describe(state), []
    for call in (shardkeep.save, shardkeep.load):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = status("VmRSS")
        result: Any = call(path, state if call is shardkeep.save else target, memory=BUDGET)
        extra.append(status("VmHWM") - before)
    require_equal(result, state)
    return [extra[0], extra[1] - sum(array.nbytes for array in state.values())]


def fetch_from_peer(rank: int, address: str, root: str) -> float:
    """Bytes a second that this process receives, when the two have swapped their directories."""
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    state = make_state(20, harness.SIDE)
    os.chdir(f"{root}/{rank}")
    shardkeep.save("ckpt", state)
    os.chdir(f"{root}/{1 - rank}")
    rates = []
    for _ in range(4):
        loaded = shardkeep.load("ckpt", describe(state), report=(report := shardkeep.LoadReport()))
        require_equal(loaded, state)
        rates.append(sum(array.nbytes for array in state.values()) / 2 / report.duration)
    jax.distributed.shutdown()
    return statistics.median(rates[1:])


def main() -> None:
    arguments = harness.parser_with_places(__doc__, rounds=3).parse_args()
    logging.disable(logging.WARNING)
    spawn = multiprocessing.get_context("spawn")
    print(
        f"JAX {jax.__version__}, 4 CPU devices, tmpfs. Median seconds of {arguments.rounds} rounds"
    )
    with tempfile.TemporaryDirectory(dir=arguments.tmpfs) as root:
        for work in WORKS:
            compare(work, Path(root, "speed"), arguments.rounds)
            with ProcessPoolExecutor(1, spawn) as process:
                extra = process.submit(extra_memory, work, Path(root, "memory")).result()
            outcome = "met" if max(extra) <= BUDGET + SLACK else "MISSED"
            print(f"  extra MiB, save / load: {extra[0] // MIB} / {extra[1] // MIB}; ", end="")
            print(f"at most {(BUDGET + SLACK) // MIB} is {outcome}", flush=True)

        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        for rank in range(2):
            Path(root, str(rank)).mkdir()
        with ProcessPoolExecutor(2, spawn) as pair:
            rate = min(pair.map(fetch_from_peer, range(2), [address] * 2, [root] * 2))
        print(f"\nTwo processes load all from each other at {rate / MIB:.0f} MiB/s each")


if __name__ == "__main__":
    main()
