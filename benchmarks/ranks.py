"""Real processes: 4 save rows and 3 load columns, beside stock DCP; then 32 save and load."""

import multiprocessing
import shutil
import statistics
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import harness
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import State, Step, Target
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardkeep

Times = dict[str, list[float]]
CONTENDERS: dict[str, tuple[Step, Step]] = {
    "shardkeep": (shardkeep.save, shardkeep.load),
    "DCP": (
        lambda path, state: dcp.save(state, checkpoint_id=path),
        lambda path, state: dcp.load(state, checkpoint_id=path),
    ),
}


def join_group(size: int, store: Path, rank: int) -> None:
    warnings.filterwarnings("ignore", category=UserWarning, module="torch")
    torch.set_num_threads(1)  # as under torchrun
    # Only the port travels by file: the ranks meet on a TCPStore, as in a real job.
    first = dist.FileStore(str(store), size)
    if rank == 0:
        tcp = dist.TCPStore("127.0.0.1", 0, size, is_master=True, wait_for_workers=False)
        first.set("port", str(tcp.port))
    else:
        tcp = dist.TCPStore("127.0.0.1", int(first.get("port")), size)
    dist.init_process_group("gloo", store=tcp, rank=rank, world_size=size)


def as_rank(work: Callable[[], Times], size: int, store: Path, rank: int) -> Times:
    join_group(size, store, rank)
    times = work()
    dist.barrier()
    dist.destroy_process_group()
    return times


def on_ranks(size: int, work: Callable[[], Times]) -> Times:
    """Runs `work` on this many new processes, and returns rank 0's result."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__"])
    with tempfile.TemporaryDirectory() as place, ProcessPoolExecutor(size, context) as processes:
        run = partial(as_rank, work, size, Path(place, "store"))
        return next(iter(list(processes.map(run, range(size)))))


def sharded_state(count: int, side: int, mesh_shape: tuple[int, ...], *placements: Any) -> State:
    """A state of DTensors. It has the same numbers on any layout, and no two alike in a tensor."""
    mesh = init_device_mesh("cpu", mesh_shape)
    local = torch.arange(side * side, dtype=torch.int32).view(side, side)
    for axis, placement in enumerate(placements):
        if isinstance(placement, Shard):
            local = local.chunk(mesh.size(axis), placement.dim)[mesh.get_local_rank(axis)]
    shape, strides = torch.Size((side, side)), (side, 1)
    return {
        f"layer{n}": DTensor.from_local(
            (local + n).contiguous(), mesh, placements, shape=shape, stride=strides
        )
        for n in range(count)
    }


def slowest(step: Step, path: Path | str, state: State) -> float:
    """Collective. The seconds that the slowest rank takes for the step."""
    dist.barrier()
    took = torch.tensor(harness.seconds(step, path, state))
    dist.all_reduce(took, dist.ReduceOp.MAX)
    return float(took)


def save(root: Path, rounds: int, make_state: Callable[[], State]) -> Times:
    state = make_state()
    times: Times = defaultdict(list)
    for name, is_counted in harness.in_turns(list(CONTENDERS), rounds):
        if dist.get_rank() == 0:
            shutil.rmtree(root / name, ignore_errors=True)
            harness.warm_up_memory(harness.size_of(state))
        times[name] += [slowest(CONTENDERS[name][0], root / name, state)] * is_counted
    return times


def load(root: Path, rounds: int, make_state: Callable[[], State]) -> Times:
    state = make_state()
    times: Times = defaultdict(list)
    shards: State = {key: tensor.to_local() for key, tensor in state.items()}  # type: ignore[attr-defined]
    expected = {key: shard.clone() for key, shard in shards.items()}
    for name, is_counted in harness.in_turns(list(CONTENDERS), rounds):
        harness.blank(shards)
        harness.make_cold(root / name)
        times[name] += [slowest(CONTENDERS[name][1], root / name, state)] * is_counted
        harness.require_equal(shards, expected, name)
    return times


def compare(title: str, place: str, rounds: int, *sides: tuple[int, Callable[[], State]]) -> float:
    """Times a save and a load, and returns how many times as fast as DCP's the load is.

    `sides` are the number of ranks and the state, first for the save and then for the load.
    """
    print(f"{title}, in {place}")
    with tempfile.TemporaryDirectory(dir=place) as root:
        for verb, (size, make_state) in zip((save, load), sides, strict=True):
            times = on_ranks(size, partial(verb, Path(root), rounds, make_state))
            for name, values in times.items():
                print(f"  {verb.__name__} {name:10} {harness.spread(values)}", flush=True)
    return statistics.median(times["DCP"]) / statistics.median(times["shardkeep"])


def main() -> None:
    arguments = harness.parser_with_places(__doc__, rounds=5).parse_args()
    large = partial(sharded_state, harness.TENSORS, harness.SIDE)
    rows, columns = (4, partial(large, (4,), Shard(0))), (3, partial(large, (3,), Shard(1)))
    for place in (arguments.tmpfs, arguments.disk):
        ratio = compare(
            "1.07 GB, 4 ranks' rows to 3 ranks' columns", place, arguments.rounds, rows, columns
        )
        print(Target("load against DCP", ratio, 4))
    many = partial(sharded_state, 200, 512)
    compare(
        "210 MB in 200 tensors, FSDP on 32 ranks to HSDP on 4 x 8",
        arguments.tmpfs,
        min(arguments.rounds, 3),
        (32, partial(many, (32,), Shard(0))),
        (32, partial(many, (4, 8), Replicate(), Shard(0))),
    )


if __name__ == "__main__":
    main()
