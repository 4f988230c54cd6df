"""What it costs to open a run and restore its latest step, by the length of the run."""

import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import harness
from harness import Target
from release import RELEASE, THIS, Job

import shardkeep

SHORT, LONG = 20, 2000


def make_run(root: Path, length: int) -> None:
    with shardkeep.Manager(root) as manager:
        for step in range(1, length + 1):
            manager.save(step, {"step": step}, metric=step)


def time_restart(root: Path, length: int) -> float:
    start = time.perf_counter()
    with shardkeep.Manager(root) as manager:
        restored = manager.restore()
        elapsed = time.perf_counter() - start
    if restored is None or restored.step != length:
        raise SystemExit(f"{root} was restored from the wrong step")
    return elapsed


def time_listing(root: Path, length: int) -> float:
    start = time.perf_counter()
    names = list(root.iterdir())
    elapsed = time.perf_counter() - start
    if len(names) < length:
        raise SystemExit(f"{root} has lost steps")
    return elapsed


def main() -> None:
    parser = harness.parser_with_places(__doc__, rounds=15)
    parser.add_argument("release", help="a directory into which pip has installed the release")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.disk) as place:
        sites = {THIS: None, RELEASE: arguments.release}
        jobs = {
            name: Job(size=1, store=Path(place) / name, site=site) for name, site in sites.items()
        }
        turns = {name: (job, time_restart) for name, job in jobs.items()}
        turns["a listing alone"] = (jobs[THIS], time_listing)
        medians = {}
        for length in (SHORT, LONG):
            root = Path(place) / "run"
            jobs[THIS].run(make_run, root, length)
            times: dict[str, list[float]] = defaultdict(list)
            for name, is_counted in harness.in_turns(list(turns), arguments.rounds):
                job, measure = turns[name]
                times[name] += [1000 * job.run(measure, root, length)] * is_counted
            print(f"Milliseconds to open a run of {length} steps and restore the latest")
            for name in turns:
                print(f"  {name:16}{harness.spread(times[name])}", flush=True)
            medians[length] = statistics.median(times[THIS])
            shutil.rmtree(root)
        print(
            Target(
                "the long run against the short",
                medians[LONG] / medians[SHORT],
                wanted=1.0,
                is_ceiling=True,
            )
        )
        for job in jobs.values():
            job.close()


if __name__ == "__main__":
    main()
