"""Times shardkeep on other stacks' checkpoints, beside each stack's own reader."""

import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import harness
import jax
import jax_speed
import orbax.checkpoint as ocp
from harness import Target
from safetensors.torch import load_file

import command
import shardkeep

ZERO_TO_FP32 = """
import os, sys, time
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert
start = time.perf_counter()
convert(*sys.argv[1:], safe_serialization=True)
for name in os.listdir(sys.argv[2]):
    os.fsync(os.open(f"{sys.argv[2]}/{name}", os.O_RDONLY))
"""
CACHES = ("cold", "warm")


def set_cache(directory: Path, cache: str) -> None:
    harness.make_cold(directory)
    for file in filter(Path.is_file, directory.rglob("*")) if cache == "warm" else ():
        with open(file, "rb") as opened:
            while opened.read(harness.MIB):
                pass


def measure_zero3(root: Path, rounds: int) -> None:
    job = [sys.executable, str(Path(__file__).with_name("zero3_job.py")), str(root)]
    subprocess.run(job, check=True, capture_output=True)
    source, out = root / "checkpoint", root / "out"
    harness.make_durable(source)
    command.run(ZERO_TO_FP32, source, root / "right")
    right = load_file(root / "right/model.safetensors")
    ours = (command.OURS, "convert", source, out, "--to", "hf", "--prefix", "model")
    commands = {
        # zero_to_fp32 writes the weights alone. With a config, transformers checks them too.
        "shardkeep convert": lambda: command.run(*ours),
        "with --config-from": lambda: command.run(*ours, "--config-from", root / "config"),
        "zero_to_fp32": lambda: command.run(ZERO_TO_FP32, source, out),
    }
    for cache in CACHES:
        print(f"ZeRO-3 to a folder of {harness.size_of(right) / 1e9:.2f} GB, {cache}, in seconds")
        results: dict[str, list[command.Measured]] = defaultdict(list)
        for name, is_counted in harness.in_turns(list(commands), rounds):
            set_cache(source, cache)
            harness.warm_up_memory(harness.size_of(right))
            results[name] += [commands[name]()] * is_counted
            harness.require_equal(load_file(out / "model.safetensors"), right, name)
            shutil.rmtree(out)
        *names, theirs = commands
        for name in names:
            command.compare_conversions({one: results[one] for one in (name, theirs)}, speedup=3)


def measure_orbax(path: Path, work: str, rounds: int, *, is_v1: bool) -> None:
    state = jax_speed.make_state(jax_speed.WORKS[work].arrays, jax_speed.WORKS[work].side)
    target, size = jax_speed.describe(state), sum(array.nbytes for array in state.values())
    save, load = jax_speed.orbax(compresses=True)
    if is_v1:
        save, load = ocp.v1.save, ocp.v1.load
    save(path, state)
    harness.make_durable(path)
    loaders: dict[str, Any] = {"shardkeep": shardkeep.load, "Orbax": load}
    for cache in CACHES:
        print(f"Orbax {'v1' if is_v1 else 'v0'}, {work}, {cache}, in seconds")
        times: dict[str, list[float]] = defaultdict(list)
        for name, is_counted in harness.in_turns(list(loaders), rounds):
            set_cache(path, cache)
            harness.warm_up_memory(size)
            start = time.perf_counter()
            loaded = jax.block_until_ready(loaders[name](path, target))
            times[name] += [time.perf_counter() - start] * is_counted
            jax_speed.require_equal(loaded, state)
            del loaded
        for name, values in times.items():
            print(f"  {name}: {harness.spread(values)}")
        ours, theirs = (statistics.median(times[name]) for name in loaders)
        print(Target("against Orbax", theirs / ours, 1))
    shutil.rmtree(path)


def main() -> None:
    arguments = harness.parser_with_places(__doc__, rounds=3).parse_args()
    logging.getLogger("absl").setLevel(logging.ERROR)
    # For the processes that run DeepSpeed.
    os.environ.update(PYTHONPATH=f"{sys.prefix}/deepspeed-apart", DS_ACCELERATOR="cpu")
    os.environ["TQDM_DISABLE"] = "1"
    with tempfile.TemporaryDirectory(dir=arguments.disk) as place:
        measure_zero3(Path(place), arguments.rounds)
    with tempfile.TemporaryDirectory(dir=arguments.disk) as place:
        for is_v1 in (False, True):
            work = next(iter(jax_speed.WORKS))
            measure_orbax(Path(place, "orbax"), work, arguments.rounds, is_v1=is_v1)


if __name__ == "__main__":
    main()
