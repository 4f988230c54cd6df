"""Measures what a LoRA run writes and stores, and what reuse costs where everything changes.

Run it through scripts/benchmark, which gives it the server and a network of loopback alone. The
model has the architecture of SmolLM2-135M, with random weights.
"""

import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import peft
import servers
import torch
import transformers
from harness import Target

import shardkeep

PROXY_PORT = 9001
STEPS = 10
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def bytes_written() -> int:
    """By this process so far, as the kernel counts them."""
    return int(Path("/proc/self/io").read_text().split()[3])


def bytes_on_disk(directory: Path) -> int:
    """As du counts them: a file with several links counts once."""
    sizes = {(status := os.stat(path)).st_ino: status.st_blocks for path in directory.rglob("*")}
    return 512 * sum(sizes.values())


def train_lora(root: Path | str, count_bytes: Callable[[], int]) -> None:
    """Saves each of STEPS steps. `count_bytes` is a running count of what goes to the storage."""
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(SMOLLM2))
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    sent, durations = [], []
    with shardkeep.Manager(root, keep=STEPS) as manager:
        for step in range(STEPS):
            tokens = torch.randint(1000, (1, 8))
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            before = count_bytes()
            pending = manager.save(step, {"model": model, "optimizer": optimizer})
            assert pending is not None
            durations.append(pending.result().duration)
            sent.append(count_bytes() - before)
    harness.require_equal(shardkeep.load(root)["model"], model.state_dict(), "the last step")
    print(f"  MB sent by each save: {', '.join(f'{one / 1e6:.1f}' for one in sent)}")
    print(f"  the first took {durations[0]:.2f} s, the third on {harness.spread(durations[2:])} s")
    print(
        Target("sent from the third save on, against 2%", max(sent[2:]) / sent[0] / 0.02, 1, True)
    )


def measure_overhead(memory: Path, rounds: int) -> None:
    """Times a manager's saves beside those of `async_save`, which never looks for reuse."""
    state = harness.large_state()
    print(f"{harness.size_of(state) / 1e9:.2f} GB on tmpfs, all of which changes")
    times = defaultdict(list)
    with shardkeep.Manager(memory / "run") as manager:
        saves: dict[str, Callable[[int], Any]] = {
            "Manager": lambda step: manager.save(step, state),
            "async_save": lambda step: shardkeep.async_save(memory / f"plain-{step}", state),
        }
        for step, (name, is_counted) in enumerate(harness.in_turns(list(saves), rounds)):
            for tensor in state.values():
                tensor += 1
            harness.warm_up_memory(harness.size_of(state))
            report = saves[name](step).result()
            if is_counted:
                times[name].append(report.duration)
            shutil.rmtree(report.path)
    for name, durations in times.items():
        print(f"  {name}: {harness.spread(durations)} s")
    ratio = statistics.median(times["Manager"]) / statistics.median(times["async_save"])
    print(Target("time with reuse", ratio, 1.03, is_ceiling=True))


def main() -> None:
    arguments = harness.parser_with_places(__doc__, rounds=20).parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.disk) as disk:
        print("LoRA on the disk")
        train_lora(run := Path(disk, "run"), bytes_written)
        ratio = bytes_on_disk(run) / bytes_on_disk(run / "step-0")
        print(Target(f"{STEPS} steps on the disk, against one", ratio, 2.2, is_ceiling=True))
    with (
        tempfile.TemporaryDirectory(dir=arguments.disk) as disk,
        servers.minio(Path(disk)),
        servers.proxy(PROXY_PORT, servers.Limits()) as traffic,
    ):
        print("LoRA on MinIO")
        servers.use_endpoint(PROXY_PORT)
        train_lora("s3://bkt/run", lambda: traffic.up)
    with tempfile.TemporaryDirectory(dir=arguments.tmpfs) as tmpfs:
        measure_overhead(Path(tmpfs), arguments.rounds)


if __name__ == "__main__":
    main()
