"""How the bytes read follow the bytes wanted, and how the time follows the state's size."""

import re
import shutil
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import harness
import torch
from harness import State, Target

import shardkeep


def bytes_read() -> dict[str, int]:
    """What this process has asked of the kernel, and what the kernel has asked of a disk for it."""
    fields = dict(re.findall(r"(\w+): (\d+)", Path("/proc/self/io").read_text()))
    return {"asked for": int(fields["rchar"]), "from the disk": int(fields["read_bytes"])}


def load_an_eighth(title: str, source: State, path: Path) -> None:
    """Compares the bytes read with those wanted, for an eighth of the keys or of each tensor."""
    shardkeep.save(path, source)
    by_keys = {key: source[key] for key in list(source)[::8]}
    by_rows = {key: tensor.chunk(8)[3] for key, tensor in source.items()}
    for how, wanted in (("keys", by_keys), ("rows", by_rows)):
        target = {key: torch.full_like(part, harness.SENTINEL) for key, part in wanted.items()}
        into = {
            key: shardkeep.Sharded(
                source[key].shape, [((3 * len(part) * (how == "rows"), 0), part)]
            )
            for key, part in target.items()
        }
        harness.make_cold(path)
        before = bytes_read()
        shardkeep.load(path, into, partial=True)
        read = {name: count - before[name] for name, count in bytes_read().items()}
        harness.require_equal(target, wanted, "shardkeep")
        for name, count in read.items():
            ratio = count / harness.size_of(wanted)
            print(Target(f"{title}, by {how}, {name}", ratio, 1.1, is_ceiling=True))


def grow(title: str, less: State, more: State, root: Path, rounds: int) -> None:
    """Compares the times for two states, of which `more` is ten times `less`."""
    times: dict[tuple[str, bool], list[float]] = defaultdict(list)
    for source, is_counted in harness.in_turns([less, more], rounds):
        target = {key: torch.full_like(tensor, harness.SENTINEL) for key, tensor in source.items()}
        harness.warm_up_memory(harness.size_of(source))
        save = harness.seconds(shardkeep.save, root / "grown", source)
        load = harness.seconds(shardkeep.load, root / "grown", target)
        harness.require_equal(target, source, "shardkeep")
        shutil.rmtree(root / "grown")
        times["save", source is more] += [save] * is_counted
        times["load", source is more] += [load] * is_counted
    for verb in ("save", "load"):
        short, long = (statistics.median(times[verb, is_more]) for is_more in (False, True))
        print(
            Target(
                f"{title}, {verb} in {short:.3f} and {long:.3f} s",
                long / short,
                11,
                is_ceiling=True,
            )
        )


def main() -> None:
    arguments = harness.parser_with_places(__doc__, rounds=7).parse_args()
    print("Bytes read for an eighth of a checkpoint, its manifest and indexes included")
    with tempfile.TemporaryDirectory(dir=arguments.disk) as root:
        load_an_eighth("41 tensors of 26 MB", harness.large_state(), Path(root))
        load_an_eighth("5,000 tensors of 16 KiB", harness.small_state(), Path(root))
    print("Ten times the work, on tmpfs")
    with tempfile.TemporaryDirectory(dir=arguments.tmpfs) as root:
        less, more = ({f"t{n}": torch.randn(rows, 2560) for n in range(41)} for rows in (512, 5120))
        grow("0.2 and 2.1 GB", less, more, Path(root), arguments.rounds)
        less, more = harness.small_state(5000), harness.small_state(50_000)
        grow("5,000 and 50,000 tensors", less, more, Path(root), arguments.rounds)


if __name__ == "__main__":
    main()
