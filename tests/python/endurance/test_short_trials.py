"""Short runs of the trials that scripts/endure runs at length."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("command", "last_line"),
    [
        ("kills.py disk 12", "12 kills on disk: none"),
        ("drain_kills.py disk 3", "3 kills on disk: none"),
        pytest.param("soak.py 80", "80 saves: nothing", marks=pytest.mark.long),
        pytest.param(
            "rollbacks.py 3", "3 disturbances: the weights are equal", marks=pytest.mark.long
        ),
    ],
)
def test_a_slice(command, last_line):
    finished = subprocess.run(
        [sys.executable, *command.split()],
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stdout  # which begins with the seed
    assert finished.stdout.splitlines()[-1].startswith(last_line)
