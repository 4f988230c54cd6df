import os
import subprocess
import sys
from pathlib import Path

import pytest

import shardkeep
from support.ranks import free_port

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


@pytest.mark.long
def test_the_long_run_with_a_local_tier_under_torchrun(path, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    job = [DEMO.with_name("long_run.py"), path, "--steps", "5", "--local-tier", tmp_path / "local"]
    done = subprocess.run(
        [sys.executable, *launcher, *job], capture_output=True, text=True, timeout=200
    )
    assert "finished with the weights" in done.stdout, done.stderr
    assert shardkeep.Manager(path).steps() == [5]
    assert (tmp_path / "local/step-5").is_dir()
