"""Preempts, kills and rolls back a real torchrun job with loader workers at random moments.

The job must end with the weights of an undisturbed one that follows the intended lines. The seed
fixes the order of the disturbances and their delays.
"""

import argparse
import collections
import random
import signal
import tempfile
import time

import shardkeep
from support.loader_job import TARGETS, Job, line_of


def disturb(root, kind, lines, dice):
    """Starts the job, perhaps from an earlier step, and stops it. A rollback adds to `lines`."""
    reader = shardkeep.Manager(root)
    latest, back_to = reader.latest_step(), None
    live = [one.step for one in reader.history() if one.state == "committed"]
    if kind == "rollback" and len(live) > 1:
        back_to = dice.choice(live[:-1])
        lines.append(back_to)
    with Job(root, lines=lines, back_to=back_to) as job:
        job.wait_for_training()
        resumed = job.last("resumed")
        assert resumed == (back_to or latest), f"it resumed from {resumed}, and not {latest}"
        assert resumed is None or job.last("line") == line_of(resumed, lines), (
            "it is on another line"
        )
        # Half of the rollbacks are killed before any step of the new line is due.
        time.sleep(dice.uniform(0, 0.6) * (back_to is None or dice.random() < 0.5))
        if kind == "preemption":
            getattr(job, f"signal_{dice.choice(TARGETS)}")(signal.SIGTERM)
            job.wait_for_end()
            assert reader.latest_step() == job.last("stopped") == job.last("trained"), (
                job.output.read_text()
            )
    job.wait_for_end()
    assert (reader.latest_step() or 0) <= job.last("trained") + 1, "an abandoned step is the latest"
    return "kill" if kind == "rollback" and back_to is None else kind


def final_weights(root, steps, lines):
    with Job(root, steps=steps, lines=lines) as job:
        job.wait_for_end()
        assert job.last("weights"), job.output.read_text()
        return job.last("weights")


def main(count, seed):
    print(f"seed {seed}", flush=True)
    dice, lines = random.Random(seed), [0]
    kinds = [("preemption", "rollback", "kill")[number % 3] for number in range(count)]
    kinds[1:] = dice.sample(kinds[1:], count - 1)
    with tempfile.TemporaryDirectory() as place:
        done = collections.Counter(disturb(f"{place}/run", kind, lines, dice) for kind in kinds)
        steps = shardkeep.Manager(f"{place}/run").latest_step() + 10
        weights = [
            final_weights(f"{place}/{name}", steps, lines) for name in ("run", "undisturbed")
        ]
    assert weights[0] == weights[1], "the weights differ"
    print(f"{count} disturbances: the weights are equal, after {steps} steps and {dict(done)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="of disturbances")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
