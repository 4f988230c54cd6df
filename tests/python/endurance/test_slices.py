"""A little of what scripts/endure runs at length."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("kills.py disk 12", "12 kills on disk: none"),
        ("soak.py 80", "80 saves: nothing"),
        ("rollbacks.py 3", "3 disturbances: the weights are equal"),
    ],
)
def test_a_slice(command, verdict):
    printed = subprocess.check_output(
        [sys.executable, *command.split()],
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        text=True,
        timeout=300,
    )
    assert printed.splitlines()[-1].startswith(verdict)
