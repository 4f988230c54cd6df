"""Times shardkeep, its peers and fio side by side in one process, and draws the chart."""

import logging
import shutil
import statistics
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import chart
import fio
import harness
import torch
from chart import Times
from contenders import OURS, Contender, all_contenders
from harness import State, Target

from shardkeep import _core


@dataclass
class Work:
    """A state, the storage that it goes to, and the targets for it."""

    title: str
    make_state: Callable[[], State]
    is_on_disk: bool
    # How many times as fast a save and a load should be, by contender. "peer" is the fastest one.
    targets: dict[str, tuple[float, float]]


WORKS = {
    "tmpfs": Work(
        "1.07 GB in 41 tensors, tmpfs",
        harness.large_state,
        is_on_disk=False,
        targets={"peer": (1, 1), "fio": (0.9, 0.9)},
    ),
    "disk": Work(
        "1.07 GB in 41 tensors, disk",
        harness.large_state,
        is_on_disk=True,
        targets={"peer": (1, 1), "fio": (0.9, 0.9)},
    ),
    "small": Work(
        "5,000 tensors of 16 KiB, disk",
        harness.small_state,
        is_on_disk=True,
        targets={"peer": (2, 2), "DCP": (10, 10)},
    ),
}


def run(contender: Contender, path: Path, source: State, target: State) -> tuple[float, float]:
    """The seconds of one durable save and one cold load."""
    save = harness.seconds(contender.save, path, source)
    harness.make_cold(path)
    harness.blank(target)
    load = harness.seconds(contender.load, path, target)
    harness.require_equal(target, source, contender.name)
    return save, load


def measure(work: Work, contenders: list[Contender], root: Path, rounds: int) -> Times:
    source = work.make_state()
    target = {key: torch.zeros_like(tensor) for key, tensor in source.items()}
    size, path = harness.size_of(source), root / "checkpoint"
    modes = list(fio.MODES)[: None if work.is_on_disk else 1]
    entrants: list[Contender | str] = [*contenders, *modes]
    times: Times = defaultdict(list)
    for entrant, is_counted in harness.in_turns(entrants, rounds):
        harness.warm_up_memory(size)
        if isinstance(entrant, str):
            name, took = entrant, fio.measure(entrant, path, size)
        else:
            name, took = entrant.name, run(entrant, path, source, target)
        shutil.rmtree(path)
        for verb, value in zip(("save", "load"), took, strict=True):
            times[name, verb] += [value] * is_counted
    return times


def report(work: Work, times: Times) -> None:
    print(f"\n{work.title}\n\n| | Save | Load |\n|---|---|---|")
    for name in dict.fromkeys(name for name, _ in times):
        save, load = (harness.spread(times[name, verb]) for verb in ("save", "load"))
        print(f"| {name} | {save} | {load} |")
    print()
    for position, verb in enumerate(("save", "load")):
        medians = {n: statistics.median(v) for n, v in chart.best_settings(times, verb).items()}
        peers = [name for name in medians if name not in (OURS, "fio")]
        for whom, wanted in work.targets.items():
            name = min(peers, key=medians.__getitem__) if whom == "peer" else whom
            if name in medians:
                print(
                    Target(
                        f"{verb} against {name}", medians[name] / medians[OURS], wanted[position]
                    ),
                    flush=True,
                )


def main() -> None:
    parser = harness.parser_with_places(__doc__, rounds=5)
    parser.add_argument("--work", choices=WORKS, action="append", help="only this; may be repeated")
    parser.add_argument("--peer", action="append", help="only peers whose name starts so")
    parser.add_argument("--chart", type=Path, default=Path("build/speed.svg"))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is")
    logging.disable(logging.WARNING)
    chosen = (OURS, *(arguments.peer or [""]))
    contenders = [one for one in all_contenders() if one.name.startswith(chosen)]
    if len(contenders) == 1:
        parser.error("no peer has such a name; try safetensors, torch, DCP or Orbax")
    print(f"torch {torch.__version__}, CRC by {_core.CRC_KERNEL}")
    print(f"Median seconds of {arguments.rounds} rounds, with the range")
    results = {}
    for work in (WORKS[name] for name in arguments.work or WORKS):
        place = arguments.disk if work.is_on_disk else arguments.tmpfs
        with tempfile.TemporaryDirectory(dir=place) as root:
            results[work.title] = measure(work, contenders, Path(root).resolve(), arguments.rounds)
        report(work, results[work.title])
    chart.draw(results, arguments.chart)
    print(f"\nThe chart is in {arguments.chart}")


if __name__ == "__main__":
    main()
