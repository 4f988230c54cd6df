import os
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[3] / "examples/two_hosts.py"


def run_demo(**environment):
    done = subprocess.run(
        [sys.executable, DEMO],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The logits are the same" in done.stdout
    return done.stdout


def test_three_hosts_get_the_logits_that_two_saved():
    listing = run_demo(RES_OPTIONS="")  # it looks the Hub up
    assert "host0/checkpoint/data." in listing
    assert "host1/checkpoint/data." in listing


@pytest.mark.long
def test_without_the_model_hub_it_says_so(tmp_path):
    assert "using random weights" in run_demo(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
