"""A 1 GB mixture of experts, from its folder into FSDP2 on 4 ranks and out, beside transformers.

A load is timed from nothing to a sharded model with its weights. An export ends when it is durable.
"""

import ctypes
import gc
import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import harness
import memory
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from harness import MIB, Target
from ranks import Times, on_ranks, slowest
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.distributed.configuration_utils import DistributedConfig

import shardkeep

RANKS = 4
BUDGETS = (16 * MIB, 64 * MIB, 256 * MIB)
CONFIG = transformers.Qwen3MoeConfig(
    vocab_size=32768,
    hidden_size=1024,
    num_hidden_layers=8,
    num_attention_heads=16,
    num_key_value_heads=8,
    num_experts=32,
    moe_intermediate_size=512,
)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def sharded(model: Any) -> Any:
    for module in (*model.model.layers, model):
        fully_shard(module)
    return model


def on_meta(folder: Path) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


def load_distributed(folder: Path) -> Any:
    spread = DistributedConfig(fsdp_size=RANKS)
    return AutoModelForCausalLM.from_pretrained(folder, distributed_config=spread)


def durably(write: Callable[[Path, Any], object], folder: Path, model: Any) -> None:
    write(folder, model)
    dist.barrier()
    if dist.get_rank() == 0:
        harness.make_durable(folder)


def write_with_dcp(folder: Path, model: Any) -> None:
    """Exports with DCP's writer, which keeps the model's layout in memory and writes no config."""
    state = model.state_dict()
    files = {key: 1 + position * RANKS // len(state) for position, key in enumerate(state)}
    writer = dcp.HuggingFaceStorageWriter(
        str(folder),
        fqn_to_index_mapping=files,
        save_distributed=True,
        enable_consolidation=True,
        thread_count_consolidation=RANKS,
    )
    dcp.save(state, storage_writer=writer)
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder / "sharded")  # so that only the result is synced


LOADS: dict[str, Callable[[Path], Any]] = {
    "shardkeep": lambda folder: shardkeep.load(folder, sharded(on_meta(folder))),
    "transformers' distributed load": load_distributed,
    "from_pretrained, then shard": lambda folder: sharded(
        AutoModelForCausalLM.from_pretrained(folder)
    ),
}
EXPORTS: dict[str, Callable[[Path, Any], object]] = {
    "shardkeep": shardkeep.export,
    "gather, then save_pretrained": partial(
        durably, lambda folder, model: model.save_pretrained(folder)
    ),
    "DCP's writer, consolidated": partial(durably, write_with_dcp),
}


def shards_of(model: Any) -> harness.State:
    return {key: tensor.to_local() for key, tensor in model.state_dict().items()}


def tensors_in(folder: Path) -> harness.State:
    files = folder.glob("*.safetensors")
    return {key: one for file in files for key, one in safetensors.torch.load_file(file).items()}


def time_loads(folder: Path, rounds: int) -> Times:
    expected = {key: shard.clone() for key, shard in shards_of(load_distributed(folder)).items()}
    times: Times = defaultdict(list)
    models: list[Any] = []
    for name, is_counted in harness.in_turns(list(LOADS), rounds):
        dist.barrier()
        if dist.get_rank() == 0:
            harness.make_cold(folder)
            harness.warm_up_memory(2 << 30)
        took = slowest(lambda *_, name=name: models.append(LOADS[name](folder)), folder, {})
        times[name] += [took] * is_counted
        harness.require_equal(shards_of(models.pop()), expected, name)
        release_memory()
    return times


def time_exports(folder: Path, rounds: int) -> Times:
    model, out = load_distributed(folder), folder.with_name("out")
    times: Times = defaultdict(list)
    for name, is_counted in harness.in_turns(list(EXPORTS), rounds):
        if dist.get_rank() == 0:
            harness.warm_up_memory(2 << 30)
        times[name] += [slowest(EXPORTS[name], out, model)] * is_counted  # type: ignore[arg-type]
        if dist.get_rank() == 0:
            if not name.startswith("DCP"):
                harness.require_equal(tensors_in(out), tensors_in(folder), name)
            shutil.rmtree(out)
        release_memory()
    return times


def release_memory() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def peak_of(work: Callable[[], object]) -> float:
    """Collective. The most that any rank's resident memory rises during the work, in MiB."""
    release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory.status("VmRSS")
    work()
    extra = torch.tensor(memory.status("VmHWM") - before)
    dist.all_reduce(extra, dist.ReduceOp.MAX)
    return int(extra) / MIB


def measure_memory(folder: Path, budget: int) -> Times:
    """The extra memory of a process's first load and export. The shards are not extra."""
    model = sharded(on_meta(folder))
    load = peak_of(lambda: shardkeep.load(folder, model, memory=budget))
    out = folder.with_name(f"out-{budget}")
    export = peak_of(lambda: shardkeep.export(out, model, memory=budget))
    return {"load": [load - harness.size_of(shards_of(model)) / MIB], "export": [export]}


def report(what: str, times: Times) -> None:
    for name, values in times.items():
        print(f"  {what:7}{name:32}{harness.spread(values)}")
    medians = {name: statistics.median(values) for name, values in times.items()}
    ours = medians.pop("shardkeep")
    print(Target(f"{what} against the faster of the others", min(medians.values()) / ours, 2))


def main() -> None:
    arguments = harness.parser_with_places(__doc__, rounds=5).parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    for place in (arguments.tmpfs, arguments.disk):
        with tempfile.TemporaryDirectory(dir=place) as root:
            folder = Path(root, "model")
            AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).save_pretrained(folder)
            harness.make_durable(folder)
            size = sum(file.stat().st_size for file in folder.iterdir())
            print(f"Qwen3-MoE of {size / 1e9:.2f} GB on {RANKS} ranks, in {place}", flush=True)
            report("load", on_ranks(RANKS, partial(time_loads, folder, arguments.rounds)))
            report("export", on_ranks(RANKS, partial(time_exports, folder, arguments.rounds)))
            for budget in BUDGETS:
                extra = on_ranks(RANKS, partial(measure_memory, folder, budget))
                for verb, (used,) in extra.items():
                    allowed = (budget + memory.SLACK) / MIB
                    what = (
                        f"{verb} with memory={budget // MIB} MiB takes {used:.0f} MiB, of that + 32"
                    )
                    print(Target(what, used / allowed, 1, is_ceiling=True), flush=True)


if __name__ == "__main__":
    main()
