"""A torchrun job with data-loader workers, and the ways in which a scheduler stops one.

Run as a script, it is that job. Each step's data depends on the line that the step belongs to, so
the weights tell which lines a run has passed through.
"""

import argparse
import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import torch
import torch.distributed as dist

import shardkeep

STEPS_PER_EPOCH = 25  # so that signals also meet workers that are just starting


class Batches(torch.utils.data.Dataset):
    def __init__(self, steps, lines, rank):
        self.steps, self.lines, self.rank = steps, lines, rank

    def __len__(self):
        return len(self.steps)

    def __getitem__(self, index):
        step = self.steps[index]
        seed = (line_of(step, self.lines) * 10**6 + step) * 10 + self.rank
        return step, torch.randn(8, 16, generator=torch.Generator().manual_seed(seed))


def line_of(step, lines):
    """`lines` has, for each line, the step that it sets out from."""
    return max(line for line, start in enumerate(lines) if start < step)


def batches(first, last, lines, method):
    for start in range(first, last + 1, STEPS_PER_EPOCH):
        steps = range(start, min(start + STEPS_PER_EPOCH, last + 1))
        yield from torch.utils.data.DataLoader(
            Batches(steps, lines, dist.get_rank()),
            batch_size=None,
            num_workers=2,
            multiprocessing_context=method,
        )


def train(root, log, steps, lines, back_to, method):
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 16)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    state = {"model": model, "optimizer": optimizer, "line": 0}
    with shardkeep.Manager(root, keep=3, every=5) as manager:
        restored = manager.restore(state, step=back_to, missing_ok=True)
        log(resumed=restored and restored.step, line=state["line"])
        for step, batch in batches(restored.step + 1 if restored else 1, steps, lines, method):
            (model(batch) - batch.sin()).square().mean().backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0.01)
            manager.save(step, state | {"line": line_of(step, lines)})
            log(trained=step)
            if manager.should_stop:
                log(stopped=step)
                return
    log(weights=hashlib.sha256(model.weight.detach().numpy().tobytes()).hexdigest())


class Job:
    """One launch of torchrun, on two ranks."""

    def __init__(self, root, *, steps=10**6, lines=(0,), back_to=None, method="fork"):
        self.token = uuid.uuid4().hex
        self.log, self.output = (Path(f"{root}.{self.token}.{end}") for end in ("log", "out"))
        self.log.touch()
        options = [steps, list(lines), back_to, method]
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        rendezvous = [
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
        ]
        with self.output.open("w") as output:
            self.torchrun = subprocess.Popen(
                [*launcher, *rendezvous, __file__, str(root), str(self.log), json.dumps(options)],
                env=os.environ
                | {"LOADER_JOB": self.token, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while self.processes():  # a rank may start a worker just before it is killed
            self.signal_every_process(signal.SIGKILL)
        self.torchrun.wait()

    def processes(self):
        """The ids of all that this launch has started, and that still run."""
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"LOADER_JOB={self.token}".encode() in (path / "environ").read_bytes():
                    found.append(int(path.name))
        return found

    def last(self, name):
        """What rank 0 last logged under this name."""
        lines = self.log.read_text().split("\n")[:-1]
        return next((one[name] for one in map(json.loads, reversed(lines)) if name in one), None)

    def wait_until(self, condition, what):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, f"no {what}:\n{self.output.read_text()}"
            time.sleep(0.01)

    def wait_for_training(self):
        self.wait_until(lambda: self.last("trained") or self.torchrun.poll() is not None, "step")
        assert self.last("trained"), self.output.read_text()

    def wait_for_end(self):
        self.wait_until(lambda: self.torchrun.poll() is not None and not self.processes(), "end")

    def signal_torchrun(self, number):
        self.torchrun.send_signal(number)

    def signal_groups(self, number):
        """torchrun gives each rank a process group of its own."""
        groups = set()
        for process in self.processes():
            with contextlib.suppress(ProcessLookupError):
                groups.add(os.getpgid(process))
        for group in groups - {self.torchrun.pid}:
            os.killpg(group, number)

    def signal_every_process(self, number):
        """As Slurm does, one after the other. The workers get it before their ranks."""
        for process in sorted(self.processes(), reverse=True):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)


TARGETS = ("torchrun", "groups", "every_process")

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("root", "log", "options"):
        parser.add_argument(name)
    given = parser.parse_args()
    dist.init_process_group("gloo")

    def log(**facts):
        if dist.get_rank() == 0:
            with open(given.log, "a") as file:
                file.write(json.dumps(facts) + "\n")

    train(given.root, log, *json.loads(given.options))
    dist.destroy_process_group()
