"""Times loads by 4 ranks that want the same bytes, and counts what they take from the bucket.

Run it through scripts/benchmark, which gives it the server and a network of loopback alone.
"""

import ctypes
import itertools
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import fsspec
import harness
import memory
import ranks
import safetensors.torch
import servers
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import MIB, State, Step, Target
from ranks import Times
from torch.distributed.tensor import Replicate, Shard

import shardkeep

RANKS = 4
SIZE = harness.TENSORS * harness.SIDE**2 * 4
PROXY_PORT = 9001


def stream_with_runai(root: Path | str, state: State) -> None:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files([f"{root}/model.safetensors"], device="cpu", is_distributed=True)
        for key, tensor in streamer.get_tensors():
            state[key].to_local().copy_(tensor)  # type: ignore[attr-defined]


def load_with_stock(root: Path | str, state: State) -> None:
    # By default s3fs reads 50 MiB ahead, which would multiply the bytes that stock DCP takes.
    fsspec.config.conf["s3"] = {"default_block_size": MIB // 4}
    fsspec.filesystem("s3").invalidate_cache()
    dcp.load(state, checkpoint_id=f"{root}/stock")


def load_with_shardkeep(name: str, root: Path | str, state: State, **options: object) -> None:
    shardkeep.load(f"{root}/{name}", state, **options)  # type: ignore[arg-type]


LOADS: dict[str, Step] = {
    "shardkeep": partial(load_with_shardkeep, "ours"),
    "shardkeep, share_reads=True": partial(load_with_shardkeep, "ours", share_reads=True),
    "shardkeep, share_reads=False": partial(load_with_shardkeep, "ours", share_reads=False),
    "shardkeep, of safetensors": partial(load_with_shardkeep, "model.safetensors"),
    "shardkeep, of stock DCP's": partial(load_with_shardkeep, "stock"),
    "Run:ai": stream_with_runai,
    "DCP": load_with_stock,
}
LAYOUTS = {"replicas": Replicate(), "rows": Shard(0), "columns": Shard(1)}


def state_in(layout: str) -> State:
    return ranks.sharded_state(harness.TENSORS, harness.SIDE, (RANKS,), LAYOUTS[layout])


def save_all(roots: list[str]) -> Times:
    """Saves the state in rows, in each of the three formats."""
    state = state_in("rows")
    for root in roots:
        shardkeep.save(f"{root}/ours", state)
        dcp.save(state, checkpoint_id=f"{root}/stock")
    whole = {key: tensor.full_tensor() for key, tensor in state.items()}  # type: ignore[attr-defined]
    for root in roots if dist.get_rank() == 0 else ():
        with fsspec.open(f"{root}/model.safetensors", "wb") as file:
            file.write(safetensors.torch.save(whole))
    return {}


def time_loads(root: str, port: int, layout: str, names: list[str], rounds: int) -> Times:
    """The seconds of each load. With no rounds, each runs once and has no warm-up."""
    servers.use_endpoint(port)
    state = state_in(layout)
    shards: State = {key: tensor.to_local() for key, tensor in state.items()}  # type: ignore[attr-defined]
    expected = {key: shard.clone() for key, shard in shards.items()}
    times: Times = defaultdict(list)
    for name, is_counted in harness.in_turns(names, rounds):
        harness.blank(shards)
        times[name] += [ranks.slowest(LOADS[name], root, state)] * (is_counted or rounds == 0)
        harness.require_equal(shards, expected, name)
    return times


def extra_memory(layout: str, budget: int) -> Times:
    servers.use_endpoint(servers.SERVER_PORT)
    state = state_in(layout)
    shardkeep.save("s3://bkt/warm", 0)  # importing the client is no part of the budget
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory.status("VmRSS")
    shardkeep.load("s3://bkt/ours", state, memory=budget)
    return {"MiB": [(memory.status("VmHWM") - before) / MIB]}


def compare(title: str, work: Callable[[], Times]) -> dict[str, float]:
    print(title)
    times = ranks.on_ranks(RANKS, work)
    for name, values in times.items():
        print(f"  {name:30} {harness.spread(values)}", flush=True)
    return {name: statistics.median(values) for name, values in times.items()}


def count_bytes() -> None:
    print("Bytes that the bucket sends, as a multiple of the tensors'")
    ours = [name for name in LOADS if name.startswith("shardkeep") and "True" not in name]
    with servers.proxy(PROXY_PORT, servers.Limits()) as traffic:
        for layout, name in itertools.product(("replicas", "columns"), ours):
            traffic.down = 0
            ranks.on_ranks(RANKS, partial(time_loads, "s3://bkt", PROXY_PORT, layout, [name], 0))
            share = Target(f"{layout}, {name}", traffic.down / SIZE, 1.05, is_ceiling=True)
            print(str(share).partition(";")[0] if "False" in name else share, flush=True)
    for layout in ("replicas", "columns"):
        for budget in (512 * MIB, 64 * MIB):
            (used,) = ranks.on_ranks(RANKS, partial(extra_memory, layout, budget))["MiB"]
            print(f"  {layout}, memory={budget // MIB} MiB: rank 0 takes {used:.0f} MiB more")


def time_throttled(rounds: int) -> None:
    names = ["shardkeep", "shardkeep, of safetensors", "Run:ai"]
    with servers.proxy(PROXY_PORT, servers.Limits(total=100e6)):
        work = partial(time_loads, "s3://bkt", PROXY_PORT, "replicas")
        title = "Replicas, from a bucket that gives 100 MB/s in all"
        medians = compare(title, partial(work, names, rounds))
        medians |= compare("The same, once", partial(work, ["DCP"], 0))
    print(Target("against DCP", medians["DCP"] / medians["shardkeep"], 3))
    print(Target("against Run:ai", medians["Run:ai"] / medians["shardkeep"], 1))


def time_unthrottled(tmpfs: str, rounds: int) -> None:
    for layout in ("replicas", "columns"):
        names = ["shardkeep", "shardkeep, share_reads=False"]
        work = partial(time_loads, "s3://bkt", servers.SERVER_PORT, layout, names, rounds)
        compare(f"{layout.capitalize()}, from the bucket as fast as it is", work)
        names = ["shardkeep", "shardkeep, share_reads=True", "DCP"]
        work = partial(time_loads, tmpfs, servers.SERVER_PORT, layout, names, rounds)
        compare(f"{layout.capitalize()}, from tmpfs", work)


def main() -> None:
    parser = harness.parser_with_places(__doc__, rounds=3)
    parser.add_argument("--part", choices=["bytes", "throttled", "fast"], action="append")
    arguments = parser.parse_args()
    parts = arguments.part or ["bytes", "throttled", "fast"]
    os.environ |= {"RUNAI_STREAMER_DIST": "1", "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0"}
    with tempfile.TemporaryDirectory(dir=arguments.tmpfs) as root:
        Path(root, "server").mkdir()
        with servers.minio(Path(root, "server")):
            ranks.on_ranks(RANKS, partial(save_all, ["s3://bkt", root]))
            print(f"{SIZE / 1e9:.2f} GB that {RANKS} ranks have saved in rows")
            if "bytes" in parts:
                count_bytes()
            if "throttled" in parts:
                time_throttled(arguments.rounds)
            if "fast" in parts:
                time_unthrottled(root, arguments.rounds)


if __name__ == "__main__":
    main()
