"""Runs the shardkeep command, in this process unless that matters."""

import contextlib
import io
import json
import sys
from dataclasses import dataclass

import torch

from shardkeep._command import main
from support.tools import Replicate, Shard, ramp

PROGRAM = [sys.executable, "-m", "shardkeep"]


@dataclass
class Run:
    """The exit code of one command, and what it printed on stdout and stderr."""

    status: int
    out: str
    err: str


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return Run(status, out.getvalue(), err.getvalue())


def report(*arguments, status=0):
    """Returns the parsed output of --json. The text for people must come with the same status."""
    if arguments[0] in ("inspect", "verify", "diff"):
        assert (done := run(*arguments)).status == status, done
    done = run(*arguments, "--json")
    assert done.status == status, done
    found = json.loads(done.out, parse_constant=lambda name: 1 / 0)
    assert found["ok"] == (status == 0)
    return found


def refused(*arguments, saying):
    """Asserts that the command exits with 2, and that its complaint has all these phrases."""
    done = run(*arguments)
    assert (done.status, done.out) == (2, ""), done
    assert all(phrase in done.err for phrase in saying), done.err


def flip(file, at):
    """Flips the lowest bit of one byte. A negative position counts from the end."""
    with open(file, "r+b") as opened:
        opened.seek(at, 0 if at >= 0 else 2)
        byte = opened.read(1)[0]
        opened.seek(-1, 1)
        opened.write(bytes([byte ^ 1]))


def flip_element(file, tensor, index):
    """Damages one float32 of a ramp, which it finds in the file by its value and the next."""
    at = file.read_bytes().find(tensor.flatten()[index : index + 2].numpy().tobytes())
    assert at >= 0
    flip(file, at)


def sample_state(cut=lambda tensor, *placements: tensor):
    """A small state with every kind of entry. `cut` may shard its two larger tensors."""
    return {
        "model": {
            "grid": cut(ramp(400, 300, start=1000), Shard(0), Shard(1)),
            "rows": cut(ramp(5, 3).bfloat16(), Shard(0), Replicate()),
            "scalar": torch.tensor(7),
            "empty": ramp(4, 0),
        },
        "optimizer": {"groups": [{"lr": 0.1, "betas": (0.9, 0.99)}], "moment": ramp(6)},
        "step": 1000,
    }
